"""Describes a tensor as heads that are normed, rotated or both, one token range at a time."""

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fx_fusion._forms.form import tensors_of
from fx_fusion._fusions.norm_rope.form import Heads
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Cut, Fold, Index, folded
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.pieces import Pieces, Range, in_pieces
from fx_fusion.patterns.algebra.trails import follow, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, give_up, trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import at_most
from fx_fusion.patterns.norm.norms import NormMatch, Norms, norm_at
from fx_fusion.patterns.norm_rope.rotations import Pairing, RotationMatch, Table, rotation_at

_MOST_CHUNKS = 4


@dataclass(frozen=True)
class Piece:
    """`norm` and `rotation` each have the node that holds the step's result."""

    form: Heads[Any]
    norm: tuple[Node, NormMatch] | None
    rotation: tuple[Node, RotationMatch] | None

    @property
    def steps(self) -> list[tuple[Node, NormMatch | RotationMatch]]:
        return [step for step in (self.norm, self.rotation) if step]

    @property
    def claims(self) -> set[Node]:
        """The norms and rotations that it computes, and some nodes inside them."""
        return {node for node, _ in self.steps}.union(
            self.rotation[1].core if self.rotation else ()
        )


class HeadsReader:
    def __init__(self, norms: Norms, rotations: dict[Node, Pairing]) -> None:
        self._norms, self._rotations = norms, rotations
        self._stops = {*norms, *rotations}

    def describe(self, end: Node, axes: tuple[Axis, ...]) -> tuple[tuple[Axis, ...], Pieces[Piece]]:
        """Splits an axis in two where that finds more norms, or smaller tables."""
        folds: list[Fold] = []
        coarse = in_pieces(axes, axes[:-1], lambda span: self._piece(end, span, folds))
        for fold in folds:
            if fold.axis in axes and sum(axis.size != 1 for axis in axes) < 4:
                with trying("site with one more axis", end):
                    finer = self.describe(end, folded(axes, fold))
                    if _is_better(finer[1], coarse):
                        return finer
        return axes, coarse

    def _piece(self, end: Node, span: Range, folds: list[Fold]) -> Piece:
        operands = Operands(nodes.dtype(end), span.axes[-1], folds)
        element = Element(end, span.index)
        rotation = self._rotation(element, span, operands)
        norm = self._norm(rotation[1].x if rotation else element, span, operands)
        rotate_first = False
        if norm and not rotation:
            rotation = self._rotation(norm[1].x, span, operands)
            rotate_first = rotation is not None
        innermost = rotation if rotate_first else norm or rotation
        x = innermost[1].x if innermost else element
        span.cut_where(follow(x))
        form = Heads[Any](
            operands.activation(x, span.axes),
            norm and replace(norm[1].norm, across_heads=len(norm[1].reduced) > 1),
            rotation and rotation[1].rotation,
            rotate_first,
        )
        return Piece(form, norm, rotation)

    def _norm(
        self, element: Element, span: Range, operands: Operands
    ) -> tuple[Node, NormMatch] | None:
        trail = follow(element, self._stops)
        span.cut_where(trail)
        operands.note(trail.obstacle)
        node = trail.end.element.node
        if node not in self._norms or trail.end.sign != 1:
            return None
        try:
            match = norm_at(trail.end, self._norms[node], operands)
        except Unproved as obstacle:
            give_up("norm of heads", node, obstacle)
            operands.note(obstacle)
            return None
        static = all(isinstance(axis.size, int) for axis in match.reduced)
        whole = trail.end.element.index.axes == element.index.axes
        if not (static and whole and operands.channel in match.reduced and len(match.reduced) <= 2):
            return None
        return node, match

    def _rotation(
        self, element: Element, span: Range, operands: Operands
    ) -> tuple[Node, RotationMatch] | None:
        channel, trail = operands.channel, follow(element, self._stops)
        span.cut_where(trail)
        if trail.obstacle and (match := self._rotated_in_chunks(element, span, operands)):
            return trail.end.element.node, match
        rotary = channel
        if isinstance(trail.obstacle, Cut) and trail.obstacle.axis == channel:
            rotary = Axis(channel.name, trail.obstacle.at)
            trail = follow(element.substitute(channel, Index.of(rotary)), self._stops)
            span.cut_where(trail)
        node = trail.end.element.node
        pairing = self._rotations.get(node)
        if pairing is None or trail.end.sign != 1 or not isinstance(rotary.size, int):
            return None
        leading = Axis(channel.name, min(rotary.size, pairing.rotary))
        if leading.size % 2 or channel.size % 2:
            return None
        rotated = trail.end.substitute(rotary, Index.of(leading))
        match = rotation_at([rotated], leading, pairing.interleaved, self._stops, operands)
        if leading != channel:
            match = _with_tail(match, element, leading, channel, span)
        return node, match

    def _rotated_in_chunks(
        self, element: Element, span: Range, operands: Operands
    ) -> RotationMatch | None:
        """Where each chunk of a head has a rotation of its own, the chunks can pass for heads."""
        *_, across, channel = Axis("", 1), *span.axes
        if not isinstance(across.size, int) or not 2 <= across.size <= _MOST_CHUNKS:
            return None
        chunks = (element.substitute(across, Index(at)) for at in range(across.size))
        ends = [follow(chunk, self._stops).end for chunk in chunks]
        rotations = {end.element.node for end in ends}
        pairing, *others = {self._rotations.get(node) for node in rotations}
        if not pairing or others or pairing.rotary != channel.size:
            return None
        if len({(end.sign, end.rounded) for end in ends}) != 1 or ends[0].sign != 1:
            return None
        with trying("rotation of each chunk", element.node):
            match = rotation_at(ends, channel, pairing.interleaved, self._stops, operands, across)
            return replace(match, core=match.core | rotations)
        return None


def _with_tail(
    match: RotationMatch, result: Element, rotary: Axis, channel: Axis, span: Range
) -> RotationMatch:
    """Widens a partial rotation, if the other channels of `result` are those of its input."""
    tail = Index.of(Axis(channel.name, channel.size - rotary.size)) + rotary.size
    passed = follow(result.substitute(channel, tail))
    for x in follow(match.x).exact:
        step = passed.find(x.substitute(rotary, tail))
        if step and step.sign == 1:
            whole = x.substitute(rotary, Index.of(channel))
            return replace(match, x=whole, rounded=roundings(match, step))
    span.cut_where(passed)
    raise Unproved("the channels behind the rotated ones are not those of its input")


def _is_better(fine: Pieces[Piece], coarse: Pieces[Piece]) -> bool:
    def steps(described: Pieces[Piece]) -> int:
        return sum(len(piece.steps) for _, piece in described.pieces)

    def values(described: Pieces[Piece]) -> Any:
        tensors = (each for _, piece in described.pieces for each in tensors_of(piece.form))
        return sum(
            views.extent(each.element if isinstance(each, Table) else each) for each in tensors
        )

    if steps(fine) != steps(coarse):
        return steps(fine) > steps(coarse)
    return values(fine) != values(coarse) and at_most(values(fine), values(coarse))
