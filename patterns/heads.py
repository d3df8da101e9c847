"""Describes a tensor as heads that are normed, rotated or both, one token range at a time."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fx_fusion._forms import Heads, tensors_of
from fx_fusion.patterns import nodes, views
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Axis, Cut, Fold, Index, Unproved, folded
from fx_fusion.patterns.norms import NormMatch, Norms, norm_at
from fx_fusion.patterns.operands import Operands
from fx_fusion.patterns.pieces import Pieces, Range, in_pieces
from fx_fusion.patterns.rotations import Pairing, RotationMatch, Table, rotation_at
from fx_fusion.patterns.sizes import at_most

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
        coarse = in_pieces(axes, axes[:-1], lambda part: self._piece(end, part, folds))
        for fold in folds:
            if fold.axis in axes and sum(axis.size != 1 for axis in axes) < 4:
                try:
                    finer = self.describe(end, folded(axes, fold))
                except Unproved:
                    continue
                if _is_better(finer[1], coarse):
                    return finer
        return axes, coarse

    def _piece(self, end: Node, part: Range, folds: list[Fold]) -> Piece:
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
        return Piece(form, norm, rotation)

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
        if not (static and whole and operands.channel in match.reduced and len(match.reduced) <= 2):
            return None
        return node, replace(match, rounded=match.rounded | trail.end.rounded)

    def _rotation(
        self, element: Element, part: Range, operands: Operands
    ) -> tuple[Node, RotationMatch] | None:
        channel, trail = operands.channel, follow(element, self._stops)
        part.cut_where(trail)
        if trail.obstacle and (match := self._rotated_in_chunks(element, part, operands)):
            return trail.end.element.node, match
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
        match = rotation_at([rotated], leading, pairing.interleaved, self._stops, operands)
        match = replace(match, rounded=match.rounded | trail.end.rounded)
        if leading != channel:
            match = _with_tail(match, element, leading, channel, part)
        return node, match

    def _rotated_in_chunks(
        self, element: Element, part: Range, operands: Operands
    ) -> RotationMatch | None:
        """Where each chunk of a head has a rotation of its own, the chunks can pass for heads."""
        *_, across, channel = Axis("", 1), *part.axes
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
        elements = [end.element for end in ends]
        try:
            match = rotation_at(
                elements, channel, pairing.interleaved, self._stops, operands, across
            )
        except Unproved:
            return None
        return replace(match, rounded=match.rounded | ends[0].rounded, core=match.core | rotations)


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
