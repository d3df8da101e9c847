"""Describes a tensor range by range, where concatenations make its tokens differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion.patterns.algebra.index import Axis, Cut, Index
from fx_fusion.patterns.algebra.trails import Trail
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, as_size

MOST_PIECES = 4
P = TypeVar("P")


@dataclass(frozen=True)
class Range:
    """Part of a frame. `index` places its `axes` in a tensor that has the whole frame."""

    axes: tuple[Axis, ...]
    index: Index
    cuttable: frozenset[str]  # the names of the axes along which it may be cut further
    start: Size = 0

    def cut_where(self, trail: Trail) -> None:
        """Starts over in smaller ranges if that would take `trail` further."""
        if isinstance(trail.obstacle, Cut) and trail.obstacle.axis.name in self.cuttable:
            raise Recut(trail.obstacle)

    def halves(self, cut: Cut) -> Iterator[Range]:
        for start, size in ((0, cut.at), (cut.at, as_size(cut.axis.size - cut.at))):
            axis = Axis(cut.axis.name, size)
            axes = tuple(axis if each == cut.axis else each for each in self.axes)
            index = self.index.substitute(cut.axis, Index.of(axis) + start)
            yield Range(axes, index, frozenset({axis.name}), as_size(self.start + start))


class Recut(Exception):
    def __init__(self, cut: Cut) -> None:
        self.cut = cut


@dataclass(frozen=True)
class Pieces(Generic[P]):
    pieces: list[tuple[Range, P]]
    along: str | None  # the name of the axis that was cut


def in_pieces(
    axes: Sequence[Axis], cuttable: Sequence[Axis], describe: Callable[[Range], P]
) -> Pieces[P]:
    whole = Range(tuple(axes), Index.over(axes), frozenset(axis.name for axis in cuttable))
    done: list[tuple[Range, P]] = []
    pending, along = [whole], None
    while pending:
        if len(done) + len(pending) > MOST_PIECES:
            return in_pieces(axes, (), describe)
        current = pending.pop(0)
        try:
            done.append((current, describe(current)))
        except Recut as recut:
            pending[:0] = current.halves(recut.cut)
            along = recut.cut.axis.name
    return Pieces(done, along)


def resting_places(seed: Node, *, joins: bool = True) -> Iterator[tuple[Node | None, Node]]:
    """The nodes, nearest first, at which the values of `seed` could be stored, each with the node
    before it. They lie on the one path that the values take, up to the next real computation."""
    previous, node = None, seed
    for _ in range(nodes.HORIZON):
        casts = previous is not None and nodes.dtype(node) != nodes.dtype(previous)
        if previous and casts:
            widens = nodes.covers(nodes.dtype(node), nodes.dtype(previous))
            if widens or nodes.dtype(node) not in ACTIVATION_DTYPES:
                return
        if previous is None or casts or op(node) in nodes.JOINS:
            yield previous, node
        user = nodes.sole_reader(node) or _next_assignment(node)
        if user is None or not nodes.is_real(user):
            return
        if not (op(user) in nodes.SAME_VALUES or (joins and op(user) in nodes.JOINS)):
            return
        if nodes.is_in_a_series(user):
            return
        previous, node = node, user


def _next_assignment(node: Node) -> Node | None:
    """In a series of writes to slices of one tensor, each state but the last is also sliced."""
    others = [user for user in nodes.readers(node) if op(user) is not aten.slice]
    is_series = op(node) is aten.slice_scatter and [*map(op, others)] == [aten.slice_scatter]
    return others[0] if is_series and others[0].args[0] is node else None
