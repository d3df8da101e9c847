"""QK norm and RoPE sites.

Before                                          After
    q = cat([rms_norm(text), rms_norm(image)])      q = norm_rope([text, image], ...)
    q = q * cos + rotate(q) * sin

A site starts at a rotation or a QK norm, and grows forward over casts and concatenations. Its last
node is then described backwards, one token range at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import Node

from fx_fusion._forms import Joined, NormRope
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.heads import HeadsReader, Piece
from fx_fusion.patterns.index import Axis, Index, Unproved, frame
from fx_fusion.patterns.layout import as_views, batch_tokens_heads, is_heads_first
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.norms import Norms
from fx_fusion.patterns.pieces import Pieces, resting_places
from fx_fusion.patterns.rotations import Pairing
from fx_fusion.patterns.sites import Kind, Output, Part, Site, between, lost_rounding
from fx_fusion.patterns.sizes import product
from fx_fusion.patterns.views import Recipe, lies_densely


class NormRopeFinder:
    def __init__(self, norms: Norms, rotations: dict[Node, Pairing], rigid: set[Node]) -> None:
        self._norms, self._rotations, self._rigid = norms, rotations, rigid
        self._reader = HeadsReader(norms, rotations)
        self._norms_of: dict[Node, list[Node]] = defaultdict(list)  # by what they normalise
        for norm, statistic in norms.items():
            for source in nodes.origins(statistic.source, nodes.SAME_VALUES):
                self._norms_of[source].append(norm)
        self.taken: set[Node] = set()  # the norms and rotations that are part of a site

    def site(self, seed: Node, *, joins: bool = True) -> Site:
        """The largest site around a rotation or a norm."""
        reason = ""
        largest_first = reversed(list(self._ends(seed, joins)))
        options = ((end, axes) for end, width in largest_first for axes in _frames(end, width))
        for end, axes in options:
            try:
                axes, described = self._reader.describe(end, axes)
                found = {node for _, piece in described.pieces for node in piece.claims}
                if seed in found:
                    site = self._site(end, axes, described)
                    self.taken |= found
                    return site
            except Unproved as obstacle:
                reason = str(obstacle) or reason
        self.taken.add(seed)
        kind: Kind = "rope_only" if seed in self._rotations else "norm_only"
        reason = reason or "its layout is not one of rows and adjacent channels"
        return Site([Part(kind, seed, nodes.shape(seed))], declined=reason)

    def _ends(self, seed: Node, joins: bool) -> Iterator[tuple[Node, int]]:
        """Where the site could end, and the head size there."""
        if seed in self._rotations:
            width = self._rotations[seed].width
        else:
            width = min(self._norms[seed].width, nodes.shape(seed)[-1])
        chunk = width
        for previous, end in resting_places(seed, joins=joins):
            if previous and op(end) in (aten.cat, aten.slice_scatter):
                dim = argument(end, "dim")
                if product(nodes.shape(previous)[dim:]) == width:
                    width = product(nodes.shape(end)[dim:])  # a partial rotation gets its tail
            yield from ((end, each) for each in dict.fromkeys((chunk, width)) if type(each) is int)
        if seed in self._rotations:
            for norm in self._norms_of.get(end, ()):
                if self._norms[norm].width == width and _is_sole_use(end, norm):
                    yield from self._ends(norm, joins)

    def _site(self, end: Node, axes: tuple[Axis, ...], described: Pieces[Piece]) -> Site:
        order = batch_tokens_heads(axes, described)
        forms, parts, core, reasons = [], dict[Node, Part](), set[Node](), []
        for part, piece in described.pieces:
            by_name = {axis.name: axis for axis in part.axes}
            rows = [by_name.get(name, Axis("", 1)) for name in order]
            forms.append(as_views(piece.form, rows, part.axes[-1]))
            rounded = piece.norm[1].rounded if piece.norm else frozenset()
            if piece.rotation:  # float64 is there for the angles, which the tables hold already
                rounded |= piece.rotation[1].rounded - {torch.float64}
            reasons.append(lost_rounding(rounded, nodes.dtype(piece.form.x.node), nodes.dtype(end)))
            if piece.rotation:
                core |= piece.rotation[1].core
            if piece.norm:
                core.add(self._norms[piece.norm[0]].node)
            for each in _parts(piece):
                if each.kind != "norm_only" or each.node not in parts:
                    parts[each.node] = each

        sizes = {axis.name: axis.size for axis in axes}
        recipe = Recipe([*(sizes.get(name, 1) for name in order), axes[-1].size])
        place = {axis.name: dim for dim, axis in enumerate(axes)}
        recipe.permute([*sorted(range(3), key=lambda dim: place.get(order[dim], -1)), 3])
        recipe.reshape(nodes.shape(end))
        heads_first = is_heads_first(end, axes, order, end in self._rigid)
        in_memory = [order[dim] for dim in ((0, 2, 1) if heads_first else range(3))]
        rows = [axes[place[name]] for name in in_memory if name]
        keeps_strides = lies_densely(end, Index.over(axes), [*rows, axes[-1]])
        result = Joined(tuple(forms), nodes.dtype(end), heads_first)
        output = Output(end, 0, tuple(recipe.ops), keeps_strides)
        site = Site(list(parts.values()), NormRope((result,)), [output])
        site.core, site.declined = frozenset(core), next(filter(None, reasons), None)
        return site


def _frames(end: Node, width: int) -> list[tuple[Axis, ...]]:
    """The op has three dimensions in front of the channels. Of more, some must be merged."""
    try:
        axes = frame(nodes.shape(end), width)
    except Unproved:
        return []
    rows = [axis.size for axis in axes[:-1] if axis.size != 1]
    if (run := len(rows) - 2) < 2:
        return [axes]
    merged = ([*rows[:at], product(rows[at : at + run]), *rows[at + run :]] for at in range(3))
    return [frame([*each, width]) for each in merged]


def _is_sole_use(rotated: Node, norm: Node) -> bool:
    inner = between([norm], [rotated])
    return all(user in inner for each in {rotated, *inner} - {norm} for user in nodes.readers(each))


def _parts(piece: Piece) -> Iterator[Part]:
    norm_first = piece.norm and piece.rotation and not piece.form.rotate_first
    if piece.norm:
        node = piece.norm[0]
        yield Part("norm_rope" if norm_first else "norm_only", node, nodes.shape(node))
    if piece.rotation and not norm_first:
        yield Part("rope_only", piece.rotation[0], nodes.shape(piece.rotation[0]))
