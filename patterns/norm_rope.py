"""QK norm and RoPE sites.

Before                                          After
    q = cat([rms_norm(text), rms_norm(image)])      q = norm_rope([text, image], ...)
    q = q * cos + rotate(q) * sin

A site starts at a rotation or a QK norm, and grows forward over casts and concatenations. Its last
node is then described backwards, one token range at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fx_fusion.patterns import nodes, views
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.attention import WIDEST_HEAD, only_feeds_attention
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.forms import Heads, Joined, NormRope, map_tensors, tensors_of
from fx_fusion.patterns.index import Axis, Cut, Fold, Index, Unproved, folded, frame
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.norms import NormMatch, Norms, norm_at
from fx_fusion.patterns.operands import Operands
from fx_fusion.patterns.pieces import Pieces, Range, in_pieces, resting_places
from fx_fusion.patterns.rotations import ENTRY, Pairing, RotationMatch, Table, rotation_at
from fx_fusion.patterns.sites import Kind, Output, Part, Site, lost_rounding
from fx_fusion.patterns.sizes import at_most, product
from fx_fusion.patterns.views import Recipe, View


@dataclass(frozen=True)
class _Piece:
    form: Heads[Any]
    norm: tuple[Node, NormMatch] | None
    rotation: tuple[Node, RotationMatch] | None


class NormRopeFinder:
    def __init__(self, norms: Norms, rotations: dict[Node, Pairing]) -> None:
        self._norms, self._rotations = norms, rotations
        self._stops = {*norms, *rotations}
        self.taken: set[Node] = set()  # the norms and rotations that are part of a site

    def site(self, seed: Node, *, joins: bool = True) -> Site:
        """The largest site around a rotation or a norm."""
        reason = ""
        for end, width in reversed(list(self._ends(seed, joins))):
            try:
                axes, described = self._describe_finely(end, frame(nodes.shape(end), width))
                found = {
                    each[0] for _, p in described.pieces for each in (p.norm, p.rotation) if each
                }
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
        for previous, end in resting_places(seed, joins=joins):
            if previous and op(end) in nodes.JOINS:
                dim = argument(end, "dim")
                if (
                    op(end) is not aten.select_scatter
                    and product(nodes.shape(previous)[dim:]) == width
                ):
                    width = product(nodes.shape(end)[dim:])  # a partial rotation gets its tail
            if isinstance(width, int):
                yield end, width
        if seed in self._rotations:
            yield from self._norms_after(end, width, joins)

    def _norms_after(self, rotated: Node, width: int, joins: bool) -> Iterator[tuple[Node, int]]:
        passes = {*nodes.RESHAPES, *nodes.COPIES, aten.permute}
        users = nodes.consumers(rotated, lambda user: op(user) in passes)
        if any(
            op(user) not in (aten.mul, aten.pow, aten.sub, aten.div, aten.var_mean, aten.mean)
            for user in users
        ):
            return
        for norm, statistic in self._norms.items():
            is_near = norm > rotated and statistic.width == width
            if is_near and (
                statistic.source is rotated or nodes.feeds({rotated}, statistic.source, passes)
            ):
                yield from self._ends(norm, joins)

    def _describe_finely(
        self, end: Node, axes: tuple[Axis, ...]
    ) -> tuple[tuple[Axis, ...], Pieces[_Piece]]:
        """Splits an axis in two where that finds more norms, or smaller tables."""
        folds: list[Fold] = []
        coarse = in_pieces(axes, axes[:-1], lambda part: self._piece(end, part, folds))
        for fold in folds:
            if fold.axis in axes and sum(axis.size != 1 for axis in axes) < 4:
                try:
                    finer = self._describe_finely(end, folded(axes, fold))
                except Unproved:
                    continue
                if _is_better(finer[1], coarse):
                    return finer
        return axes, coarse

    def _piece(self, end: Node, part: Range, folds: list[Fold]) -> _Piece:
        operands = Operands(nodes.dtype(end), part.axes[-1], folds)
        element = Element(end, part.index)
        rotation = self._rotation(element, part, operands)
        norm = self._norm(rotation[1].x if rotation else element, part, operands)
        rotate_first = False
        if norm and not rotation:
            rotation = self._rotation(norm[1].x, part, operands)
            rotate_first = rotation is not None
        innermost = rotation if rotate_first else norm or rotation
        x = innermost[1].x if innermost else element
        part.cut_where(follow(x))
        form = Heads[Any](
            operands.activation(x, part.axes),
            norm and replace(norm[1].norm, across_heads=len(norm[1].reduced) > 1),
            rotation and rotation[1].rotation,
            rotate_first,
        )
        return _Piece(form, norm, rotation)

    def _norm(
        self, element: Element, part: Range, operands: Operands
    ) -> tuple[Node, NormMatch] | None:
        trail = follow(element, self._stops)
        part.cut_where(trail)
        operands.note(trail.obstacle)
        node = trail.end.element.node
        if node not in self._norms or trail.end.sign != 1:
            return None
        try:
            match = norm_at(trail.end.element, self._norms[node], operands)
        except Unproved as obstacle:
            operands.note(obstacle)
            return None
        static = all(isinstance(axis.size, int) for axis in match.reduced)
        whole = trail.end.element.index.axes == element.index.axes
        if (
            operands.channel not in match.reduced
            or len(match.reduced) > 2
            or not (static and whole)
        ):
            return None
        return node, replace(match, rounded=match.rounded | trail.end.rounded)

    def _rotation(
        self, element: Element, part: Range, operands: Operands
    ) -> tuple[Node, RotationMatch] | None:
        channel, trail = operands.channel, follow(element, self._stops)
        part.cut_where(trail)
        rotary = channel
        if isinstance(trail.obstacle, Cut) and trail.obstacle.axis == channel:
            rotary = Axis(channel.name, trail.obstacle.at)
            trail = follow(element.substitute(channel, Index.of(rotary)), self._stops)
            part.cut_where(trail)
        node = trail.end.element.node
        pairing = self._rotations.get(node)
        if pairing is None or trail.end.sign != 1 or not isinstance(rotary.size, int):
            return None
        leading = Axis(channel.name, min(rotary.size, pairing.rotary))
        if leading.size % 2 or channel.size % 2:
            return None
        rotated = trail.end.element.substitute(rotary, Index.of(leading))
        match = rotation_at(rotated, leading, pairing.interleaved, self._stops, operands)
        match = replace(match, rounded=match.rounded | trail.end.rounded)
        if leading != channel:
            match = _with_tail(match, element, leading, channel, part)
        return node, match

    def _site(self, end: Node, axes: tuple[Axis, ...], described: Pieces[_Piece]) -> Site:
        order = _batch_tokens_heads(axes, described)
        forms, parts, core, reasons = [], dict[Node, Part](), set[Node](), []
        for part, piece in described.pieces:
            by_name = {axis.name: axis for axis in part.axes}
            rows = [by_name.get(name, Axis("", 1)) for name in order]
            forms.append(_viewed(piece.form, rows, part.axes[-1]))
            rounded = [d for each in (piece.norm, piece.rotation) if each for d in each[1].rounded]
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
        result = Joined(tuple(forms), nodes.dtype(end), _is_heads_first(end, axes, order))
        site = Site(list(parts.values()), NormRope((result,)), [Output(end, 0, tuple(recipe.ops))])
        site.core, site.declined = frozenset(core), next(filter(None, reasons), None)
        return site


def _with_tail(
    match: RotationMatch, result: Element, rotary: Axis, channel: Axis, part: Range
) -> RotationMatch:
    """Widens a partial rotation, if the other channels of `result` are those of its input."""
    tail = Index.of(Axis(channel.name, channel.size - rotary.size)) + rotary.size
    passed = follow(result.substitute(channel, tail))
    for x in follow(match.x).exact:
        step = passed.find(x.substitute(rotary, tail))
        if step and step.sign == 1:
            whole = x.substitute(rotary, Index.of(channel))
            return replace(match, x=whole, rounded=match.rounded | step.rounded)
    part.cut_where(passed)
    raise Unproved


def _parts(piece: _Piece) -> Iterator[Part]:
    norm_first = piece.norm and piece.rotation and not piece.form.rotate_first
    if piece.norm:
        node = piece.norm[0]
        yield Part("norm_rope" if norm_first else "norm_only", node, nodes.shape(node))
    if piece.rotation and not norm_first:
        yield Part("rope_only", piece.rotation[0], nodes.shape(piece.rotation[0]))


def _is_better(fine: Pieces[_Piece], coarse: Pieces[_Piece]) -> bool:
    def steps(described: Pieces[_Piece]) -> int:
        return sum(bool(piece.norm) + bool(piece.rotation) for _, piece in described.pieces)

    def values(described: Pieces[_Piece]) -> Any:
        tensors = (each for _, piece in described.pieces for each, _ in tensors_of(piece.form))
        return sum(
            views.extent(each.element if isinstance(each, Table) else each) for each in tensors
        )

    if steps(fine) != steps(coarse):
        return steps(fine) > steps(coarse)
    return values(fine) != values(coarse) and at_most(values(fine), values(coarse))


def _batch_tokens_heads(axes: Sequence[Axis], described: Pieces[_Piece]) -> list[str]:
    """Names the op's three leading dimensions, with "" for one that is not there.

    A norm across heads and a concatenation each fix one. Any other choice gives the same values,
    but the kernel is fastest where the heads lie close together and share their table.
    """
    *rows, channel = axes
    if len(rows) > 3:
        rows = [axis for axis in rows if axis.size != 1 or axis.name == described.along]
    free = [axis for axis in rows if axis.name != described.along]
    pieces = [piece for _, piece in described.pieces]
    across = {a.name for piece in pieces if piece.norm for a in piece.norm[1].reduced - {channel}}
    if len(rows) > 3 or len(across) > 1 or described.along in across:
        raise Unproved("it has more than batch, tokens and heads in front of its channels")
    tables = [each for piece in pieces for each, _ in tensors_of(piece.form.rotation)]
    in_tables = {axis.name for table in tables for axis in table.element.index.axes}

    def unfitness(axis: Axis) -> tuple[bool, bool, float]:
        step = views.memory_step(pieces[0].form.x, axis)
        varies = axis.name in in_tables or not isinstance(axis.size, int)
        return varies, axis.size == 1, step if isinstance(step, int) else float("inf")

    heads = next(iter(across), "")
    if not heads and len(rows) == 3:
        heads = min((axis for axis in free if axis != rows[0]), key=unfitness).name
    elif not heads and len(rows) == 2 and channel.size <= WIDEST_HEAD:
        best = min(free, key=unfitness)
        heads = "" if unfitness(best)[0] else best.name
    others = [axis.name for axis in free if axis.name != heads]
    return ["", "", *others, *([described.along] if described.along else []), heads][-3:]


def _viewed(form: Heads[Any], rows: list[Axis], channel: Axis) -> Heads[View]:
    def convert(each: Element | Table, field: str) -> View:
        if isinstance(each, Element):
            return views.view(each, [*rows, channel], rank=4 if field == "x" else 0)
        table = views.view(each.element, [*rows, each.pair, ENTRY], rank=2)
        ops, shape = table.ops, (*table.shape[:-2], each.pair.size, table.shape[-1])
        if shape != table.shape:
            ops += ((aten.expand.default, (shape,)),)
        if each.reversed:
            ops += ((aten.flip.default, ((-1,),)),)
        return View(table.node, ops, shape)

    return map_tensors(form, convert)


def _is_heads_first(end: Node, axes: Sequence[Axis], order: list[str]) -> bool:
    """Attention takes any strides, and is followed by no copy if the tokens come first."""
    by_name, everything = {axis.name: axis for axis in axes}, Element(end, Index.over(axes))
    if not all(order[1:]) or only_feeds_attention(end):
        return False
    tokens, heads = (views.memory_step(everything, by_name[name]) for name in order[1:])
    return tokens == axes[-1].size and heads not in (None, 0)
