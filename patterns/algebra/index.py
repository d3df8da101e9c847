"""Positions in a tensor, for all values of some axes at once.

An `Index` is an offset into a tensor's elements in row-major order, whatever its strides are. It is
linear in its axes, so what is shown of one index holds for every batch, token and channel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph.sizes import Size, as_size, at_most, product, quotient, split, times


@dataclass(frozen=True)
class Axis:
    """A variable that runs over `range(size)`."""

    name: str
    size: Size

    def in_runs(self, length: int) -> Axis:
        """Takes one step for each `length` of this one's."""
        return Axis(f"{self.name} in runs", self.size // length)


class Fold(Unproved):
    """It could be followed if `axis` were two axes, the inner one of size `inner`."""

    def __init__(self, axis: Axis, inner: Size) -> None:
        super().__init__("an axis would have to be split in two")
        self.axis, self.inner = axis, inner


class Cut(Unproved):
    """It could be followed on either side of `at` along `axis`."""

    def __init__(self, axis: Axis, at: Size) -> None:
        super().__init__("an index crosses a concatenation or the edge of a write")
        self.axis, self.at = axis, at


@dataclass(frozen=True)
class Index:
    """`offset + sum(step · axis)`. Steps are positive, and axes of size 1 are left out."""

    offset: Size = 0
    terms: tuple[tuple[Axis, Size], ...] = ()

    @staticmethod
    def of(axis: Axis) -> Index:
        return Index(0, () if axis.size == 1 else ((axis, 1),))

    @staticmethod
    def over(axes: Sequence[Axis]) -> Index:
        """Every element of a tensor that has these axes as its dimensions."""
        return flatten([Index.of(axis) for axis in axes], [axis.size for axis in axes])

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(as_size(self.offset + other), self.terms)
        if not (self.terms and other.terms):
            return Index(as_size(self.offset + other.offset), self.terms or other.terms)
        steps = dict(self.terms)
        for axis, step in other.terms:
            steps[axis] = as_size(steps.get(axis, 0) + step)
        terms = sorted(steps.items(), key=lambda term: term[0].name)
        return Index(as_size(self.offset + other.offset), tuple(terms))

    def __mul__(self, factor: Size) -> Index:
        if factor == 1:
            return self
        terms = tuple((axis, times(step, factor)) for axis, step in self.terms if factor != 0)
        return Index(times(self.offset, factor), terms)

    @property
    def axes(self) -> set[Axis]:
        return {axis for axis, _ in self.terms}

    @property
    def last(self) -> Size:
        """The largest value. The smallest is `offset`."""
        return as_size(self.offset + sum(times(step, axis.size - 1) for axis, step in self.terms))

    def step(self, axis: Axis) -> Size:
        return dict(self.terms).get(axis, 0)

    def substitute(self, axis: Axis, value: Index) -> Index:
        others = tuple(term for term in self.terms if term[0] != axis)
        return Index(self.offset, others) + value * self.step(axis)

    def within(self, start: Size, stop: Size) -> bool:
        return at_most(start, self.offset) and at_most(self.last + 1, stop)

    def divide(self, size: Size) -> tuple[Index, Index]:
        """`(self // size, self % size)`, if both are linear."""
        if size == 1:
            return self, Index()
        if size == 0:
            raise Unproved("a dimension is empty")
        parts = [(axis, *split(step, size)) for axis, step in self.terms]
        whole, rest = split(self.offset, size)
        outer = Index(whole, tuple((axis, step) for axis, step, _ in parts if step != 0))
        inner = Index(rest, tuple((axis, step) for axis, _, step in parts if step != 0))
        if inner.within(0, size):
            return outer, inner
        for axis, step in inner.terms:
            count = quotient(size, step)
            if count not in (None, 1, axis.size) and quotient(axis.size, count) is not None:
                raise Fold(axis, count)
        raise Unproved("the index is not linear in its axes there")

    def around(self, shape: Sequence[Size], dim: int) -> tuple[Index, Index, Index]:
        """The index before `dim`, along it, and after it."""
        leading, inner = self.divide(product(shape[dim + 1 :]))
        if product(shape[:dim]) == 1:
            return Index(), leading, inner
        return (*leading.divide(shape[dim]), inner)

    def unflatten(self, shape: Sequence[Size]) -> list[Index]:
        rest, parts = self, []
        for size in reversed(shape[1:]):
            rest, part = rest.divide(size)
            parts.append(part)
        return [rest, *reversed(parts)] if shape else []


def flatten(parts: Sequence[Index], shape: Sequence[Size]) -> Index:
    total = Index()
    for part, size in zip(parts, shape, strict=True):
        total = total * size + part
    return total


def frame(shape: Sequence[Size], width: Size | None = None) -> tuple[Axis, ...]:
    """Axes that cover `shape`. With a `width`, the last one has that size."""
    sizes = list(shape)
    if width is not None:
        row = sizes.pop() if sizes else 1
        while (count := quotient(row, width)) is None:
            if not sizes:
                raise Unproved("the shape holds no whole rows of that width")
            row = times(row, sizes.pop())
        sizes += [width] if count == 1 else [count, width]
    return tuple(Axis(f"d{dim}", size) for dim, size in enumerate(sizes))


def folded(axes: Sequence[Axis], fold: Fold) -> tuple[Axis, ...]:
    at = axes.index(fold.axis)
    halves = quotient(fold.axis.size, fold.inner), fold.inner
    sizes = [axis.size for axis in axes]
    return frame([*sizes[:at], *halves, *sizes[at + 1 :]])


def rows_of_width(shape: Sequence[Size], width: Size) -> tuple[Axis, ...]:
    """A frame of two to four axes, as the kernels take. A grid of tokens is merged."""
    sizes = [axis.size for axis in frame(shape, width)]
    if len(sizes) > 4:
        sizes = [*sizes[:2], product(sizes[2:-1]), width]
    return frame([1] * (len(sizes) < 2) + sizes)
