"""QK norm and RoPE sites.

Before                                          After
    q = cat([rms_norm(text), rms_norm(image)])      q = norm_rope([text, image], ...)
    q = q * cos + rotate(q) * sin

A site starts at a rotation or a QK norm, and grows forward over casts and concatenations. Its last
node is then described backwards, one token range at a time.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from fx_fusion._fusions.norm_rope.form import Joined, NormRope
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.index import Axis, Index, frame
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.pieces import Pieces, resting_places
from fx_fusion.patterns.algebra.unproved import Unproved, give_up
from fx_fusion.patterns.algebra.views import Recipe, View, lies_densely
from fx_fusion.patterns.ends.sources import source_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.readers import rigid_nodes
from fx_fusion.patterns.graph.sizes import product
from fx_fusion.patterns.norm.norms import find_norms
from fx_fusion.patterns.norm_rope.attention import is_qk_norm, opaque_op_behind
from fx_fusion.patterns.norm_rope.heads import HeadsReader, Piece
from fx_fusion.patterns.norm_rope.layout import as_views, batch_tokens_heads, is_heads_first
from fx_fusion.patterns.norm_rope.near_misses import near_miss, unsupported_rotations
from fx_fusion.patterns.norm_rope.rotations import Pairing, find_rotations
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import (
    Declined,
    Output,
    Site,
    Subject,
    between,
    left_to_inductor,
    lost_rounding,
)

_Found = Site[NormRope[View]] | Declined


def find_norm_rope(scan: Scan) -> list[_Found]:
    """Claims the norms of its sites, and those in front of what is almost a rotation."""
    norms = scan.once(find_norms)
    rotations, misses = find_rotations(scan.graph, norms)
    finder, found = _Finder(scan, rotations), list[_Found]()
    for seed in [*rotations, *(norm for norm in norms if is_qk_norm(norm, norms[norm]))]:
        if seed not in finder.taken:
            found.append(finder.site(seed))

    # A norm that is rotated and also read as it is gets a second result.
    needed = left_to_inductor(scan.graph, [site for site in found if isinstance(site, Site)])
    for subject in [subject for each in found for subject in each.subjects]:
        if subject.kind == "norm_rope" and subject.node in needed:
            second = finder.site(subject.node, joins=False)
            found += [replace(second, is_second_result=True)] if isinstance(second, Site) else []

    almost = {
        norm: reason
        for norm, statistic in norms.items()
        if norm not in finder.taken and (reason := near_miss(norm, statistic.rows.width, misses))
    }
    scan.claimed.update(finder.taken, almost)
    found += [Declined((Subject.of("near_miss", norm),), why) for norm, why in almost.items()]
    return [*found, *unsupported_rotations(misses, almost), *_before_opaque_ops(scan)]


def _before_opaque_ops(scan: Scan) -> Iterator[Declined]:
    for norm in () if scan.precedes_autograd else scan.once(find_norms):
        if norm not in scan.claimed and (name := opaque_op_behind(norm)):
            scan.claimed.add(norm)
            subject = Subject("norm_only", norm, nodes.shape(norm), is_optional=True)
            reason = (
                f"{name} behind it is opaque; a rotation in plain PyTorch would be fused with it"
            )
            yield Declined((subject,), reason)


class _Finder:
    def __init__(self, scan: Scan, rotations: dict[Node, Pairing]) -> None:
        self._norms = norms = scan.once(find_norms)
        self._rotations, self._has_sources = rotations, not scan.precedes_autograd
        self._rigid = set(scan.graph.nodes) if scan.precedes_autograd else scan.once(rigid_nodes)
        self._reader = HeadsReader(norms, rotations)
        self._norms_of: dict[Node, list[Node]] = defaultdict(list)  # by what they normalise
        for norm, statistic in norms.items():
            for source in nodes.origins(statistic.rows.source, nodes.SAME_VALUES):
                self._norms_of[source].append(norm)
        self.taken: set[Node] = set()  # the norms and rotations that are part of a site

    def site(self, seed: Node, *, joins: bool = True) -> _Found:
        """The largest site around a rotation or a norm."""
        obstacles = []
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
                give_up("norm or rotation of heads", end, obstacle)
                obstacles.append(obstacle)
        self.taken.add(seed)
        kind = "rope_only" if seed in self._rotations else "norm_only"
        return Declined.for_all(obstacles, Subject.of(kind, seed))

    def _ends(self, seed: Node, joins: bool) -> Iterator[tuple[Node, int]]:
        """Where the site could end, and the head size there."""
        if seed in self._rotations:
            width = self._rotations[seed].width
        else:
            width = min(self._norms[seed].rows.width, nodes.shape(seed)[-1])
        chunk = width
        for previous, end in resting_places(seed, joins=joins):
            if previous and op(end) in (aten.cat, aten.slice_scatter):
                dim = argument(end, "dim")
                if product(nodes.shape(previous)[dim:]) == width:
                    width = product(nodes.shape(end)[dim:])  # a partial rotation gets its tail
            yield from ((end, each) for each in dict.fromkeys((chunk, width)) if type(each) is int)
        if seed in self._rotations:
            for norm in self._norms_of.get(end, ()):
                if self._norms[norm].rows.width == width and _is_sole_use(end, norm):
                    yield from self._ends(norm, joins)

    def _site(self, end: Node, axes: tuple[Axis, ...], described: Pieces[Piece]) -> _Found:
        order = batch_tokens_heads(axes, described)
        forms, subjects, core, reasons = [], dict[Node, Subject](), set[Node](), []
        for span, piece in described.pieces:
            by_name = {axis.name: axis for axis in span.axes}
            rows = [by_name.get(name, Axis("", 1)) for name in order]
            x, operands = piece.form.x, Operands(nodes.dtype(end), span.axes[-1])
            x, source = source_at(x, operands) if self._has_sources else (x, None)
            forms.append(as_views(replace(piece.form, x=x, source=source), rows, span.axes[-1]))
            rounded = piece.norm[1].rounded if piece.norm else frozenset()
            if piece.rotation:  # float64 is there for the angles, which the tables hold already
                rounded |= piece.rotation[1].rounded - {torch.float64}
            reasons.append(lost_rounding(rounded, nodes.dtype(piece.form.x.node), nodes.dtype(end)))
            if piece.rotation:
                core |= piece.rotation[1].core
            if piece.norm:
                core.add(self._norms[piece.norm[0]].node)
            for each in _subjects(piece):
                if each.kind != "norm_only" or each.node not in subjects:
                    subjects[each.node] = each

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
        site = Site(NormRope((result,)), (output,), tuple(subjects.values()), frozenset(core))
        return site.unless(next(filter(None, reasons), None))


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


def _subjects(piece: Piece) -> Iterator[Subject]:
    norm_first = piece.norm and piece.rotation and not piece.form.rotate_first
    if piece.norm:
        yield Subject.of("norm_rope" if norm_first else "norm_only", piece.norm[0])
    if piece.rotation and not norm_first:
        yield Subject.of("rope_only", piece.rotation[0])
