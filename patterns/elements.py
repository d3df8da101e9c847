"""Follows an element of a tensor back through the ops that only move data."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.index import Axis, Cut, Index, Unproved, flatten
from fx_fusion.patterns.nodes import aten, op, prims
from fx_fusion.patterns.sizes import Size, as_size, at_most, product, remembered

MOST_JOINS = 8  # a longer series of concatenations, writes or slices is not looked into


@dataclass(frozen=True)
class Element:
    node: Node
    index: Index

    def substitute(self, axis: Axis, value: Index) -> Element:
        return Element(self.node, self.index.substitute(axis, value))

    def operand(self, source: Node) -> Element:
        """The element of `source` that broadcasting brings to this one."""
        own, theirs = nodes.shape(self.node), nodes.shape(source)
        if product(theirs) == 1:
            return Element(source, Index())
        padded = (1,) * (len(own) - len(theirs)) + theirs
        if padded == own:
            return Element(source, self.index)
        if any(other not in (1, size) for size, other in zip(own, padded, strict=True)):
            # Equal sizes that are spelled differently: each tensor is indexed by its own.
            parts = zip(self.index.unflatten(own), padded, strict=True)
            return Element(source, flatten([Index() if n == 1 else at for at, n in parts], padded))
        # Neighbouring dimensions that are all broadcast, or all not, may share an axis.
        dims = [(size, other != 1) for size, other in zip(own, padded, strict=True) if size != 1]
        runs = itertools.groupby(dims, key=operator.itemgetter(1))
        merged = [(product(size for size, _ in run), is_kept) for is_kept, run in runs]
        index, places = Index(), self.index.unflatten([size for size, _ in merged])
        for part, (size, is_kept) in zip(places, merged, strict=True):
            index = index * size + part if is_kept else index
        return Element(source, index)


@dataclass(frozen=True)
class Step:
    """The trail's first element is `sign` times this one, rounded to each dtype of `rounded`."""

    element: Element
    sign: int = 1
    rounded: frozenset[torch.dtype] = frozenset()


@dataclass(frozen=True)
class Trail:
    steps: tuple[Step, ...]
    obstacle: Unproved | None = None

    @property
    def end(self) -> Step:
        return self.steps[-1]

    @property
    def exact(self) -> list[Element]:
        """The elements that hold the very value of the first."""
        return [step.element for step in self.steps if step.sign == 1 and not step.rounded]

    def find(self, element: Element) -> Step | None:
        return next((step for step in self.steps if step.element == element), None)


def follow(element: Element, stops: Container[Node] = (), *, past: Node | None = None) -> Trail:
    """Goes back to a computation, or to one of `stops` other than `past`."""
    steps, joins, cuts = [Step(element)], list[int](), 0
    while (rule := _RULES.get(op(element.node))) and len(steps) <= nodes.HORIZON:
        if element.node in stops and element.node is not past:
            break
        if (cuts := cuts + (rule in (_slice, _getitem))) > MOST_JOINS:
            break
        if op(element.node) in nodes.JOINS:
            joins.append(len(steps))
            if len(joins) > MOST_JOINS:  # reading midway would keep each state of the series alive
                return Trail(tuple(steps[: joins[0]]))
        node, sign, rounded = element.node, steps[-1].sign, steps[-1].rounded
        try:
            element = rule(element)
        except Unproved as obstacle:
            return Trail(tuple(steps), obstacle)
        if nodes.dtype(element.node) != (dtype := nodes.dtype(node)):
            if not (nodes.is_float(node) and nodes.is_float(element.node)):
                break
            if not nodes.covers(dtype, nodes.dtype(element.node)):
                rounded |= {dtype}
        steps.append(Step(element, sign * _sign(steps[-1].element), rounded))
    return Trail(tuple(steps))


def common_steps(trails: Sequence[Trail]) -> Iterator[list[Step]]:
    """For each node that is on all of the trails, nearest first, its step on each."""
    by_node = [{step.element.node: step for step in trail.steps} for trail in trails]
    for node in by_node[0]:
        if all(node in steps for steps in by_node):
            yield [steps[node] for steps in by_node]


def _sign(element: Element) -> int:
    node = element.node
    if op(node) is aten._conj:
        return -1 if element.index.offset % 2 else 1
    return -1 if op(node) is aten.neg or (op(node) is aten.mul and node.args[1] == -1) else 1


def _source(node: Node) -> Node:
    source = node.args[0]
    if not isinstance(source, Node) or not (nodes.is_tensor(source) or op(source) in nodes.SLICES):
        raise Unproved
    return source


def _dim(node: Node, source: Node) -> int:
    return argument(node, "dim") % max(nodes.value(source).dim(), 1)


def _in_place(element: Element) -> Element:
    """For the ops that leave each element at its row-major position."""
    node, source = element.node, _source(element.node)
    reinterprets = node.target is aten.view.dtype and nodes.dtype(node) != nodes.dtype(source)
    widens = op(node) in nodes.COPIES and len(nodes.shape(node)) != len(nodes.shape(source))
    if reinterprets or widens:
        raise Unproved
    return Element(source, element.index)


def _unit_multiple(element: Element) -> Element:
    factor = element.node.args[1]
    if type(factor) not in (int, float) or factor not in (1, -1):
        raise Unproved
    return Element(_source(element.node), element.index)


def _part_of_complex(element: Element) -> tuple[Index, int]:
    position, part = element.index.divide(2)
    if part.terms or not isinstance(element.index.offset, int):
        raise Unproved
    return position, part.offset


def _conjugate(element: Element) -> Element:
    _part_of_complex(element)
    return Element(_source(element.node), element.index)


def _complex(element: Element) -> Element:
    position, part = _part_of_complex(element)
    source: Any = element.node.args[part]
    if nodes.shape(source) != nodes.shape(element.node)[:-1]:
        raise Unproved
    return Element(source, position)


def _copy(element: Element) -> Element:
    source: Any = element.node.args[1]
    if not nodes.is_tensor(source):
        raise Unproved
    mine, theirs = nodes.value(element.node), nodes.value(source)
    if theirs.dim() > mine.dim():
        raise Unproved
    if mine.device != theirs.device or mine.is_complex() != theirs.is_complex():
        raise Unproved
    return element.operand(source)


def _permute(element: Element) -> Element:
    node, source = element.node, _source(element.node)
    order = [dim % nodes.value(node).dim() for dim in argument(node, "dims")]
    parts = element.index.unflatten(nodes.shape(node))
    moved = list(parts)
    for part, dim in zip(parts, order, strict=False):
        moved[dim] = part
    return Element(source, flatten(moved, nodes.shape(source)))


def _repeat(element: Element) -> Element:
    own, source = nodes.shape(element.node), _source(element.node)
    padded = (1,) * (len(own) - len(nodes.shape(source))) + nodes.shape(source)
    parts = zip(element.index.unflatten(own), padded, strict=True)
    return Element(source, flatten([part.divide(size)[1] for part, size in parts], padded))


def _flip(element: Element) -> Element:
    node, shape = element.node, nodes.shape(element.node)
    parts = element.index.unflatten(shape)
    for dim in argument(node, "dims"):
        dim %= max(nodes.value(node).dim(), 1)
        if not parts or parts[dim].terms:
            raise Unproved
        parts[dim] = Index(as_size(shape[dim] - 1 - parts[dim].offset))
    return Element(_source(node), flatten(parts, shape))


def _roll(element: Element) -> Element:
    """`roll` arrives as `x[..., (arange(size) + shift) % size]`."""
    node, source = element.node, _source(element.node)
    *skipped, positions = argument(node, "indices")
    if any(skipped) or op(positions) is not aten.fmod or nodes.is_tensor(positions.args[1]):
        raise Unproved
    shifted, size = positions.args
    if op(shifted) is not aten.add or op(shifted.args[0]) is not prims.iota:
        raise Unproved
    (count, shift), dim, shape = shifted.args, len(skipped), nodes.shape(source)
    if (argument(count, "start"), argument(count, "step"), argument(shifted, "alpha")) != (0, 1, 1):
        raise Unproved
    if nodes.is_tensor(shift) or {nodes.dtype(count), nodes.dtype(positions)} != {torch.int64}:
        raise Unproved
    if nodes.shape(node) != shape or as_size(size) != shape[dim] or not at_most(0, as_size(shift)):
        raise Unproved
    outer, along, inner = element.index.around(shape, dim)
    return _at(source, dim, outer, (along + as_size(shift)).divide(shape[dim])[1], inner)


def _at(source: Node, dim: int, outer: Index, along: Index, inner: Index) -> Element:
    shape = nodes.shape(source)
    return Element(source, (outer * shape[dim] + along) * product(shape[dim + 1 :]) + inner)


def _window(element: Element, source: Node, dim: int, start: Size, step: Size = 1) -> Element:
    """For a slice of `source`, or a selection, which has lost the dimension."""
    shape = list(nodes.shape(element.node))
    if len(shape) < len(nodes.shape(source)):
        shape.insert(dim, 1)
    outer, along, inner = element.index.around(shape, dim)
    return _at(source, dim, outer, along * step + start, inner)


def _start(given: Any, size: Size) -> Size:
    """Where a slice that is not empty starts."""
    start = as_size(given or 0)
    if at_most(0, start):
        return start
    if at_most(start, -1) and at_most(0, size + start):
        return as_size(size + start)
    raise Unproved


def _slice(element: Element) -> Element:
    node, source = element.node, _source(element.node)
    dim = _dim(node, source)
    given = argument(node, "start" if op(node) is aten.slice else "index")
    step = as_size(argument(node, "step") or 1)
    return _window(element, source, dim, _start(given, nodes.shape(source)[dim]), step)


def _getitem(element: Element) -> Element:
    parts, position = _source(element.node), element.node.args[1]
    if op(parts) not in nodes.SLICES or not isinstance(position, int) or position < 0:
        raise Unproved
    source = _source(parts)
    dim = _dim(parts, source)
    if op(parts) is aten.unbind:
        return _window(element, source, dim, position)
    return _window(element, source, dim, _split_starts(parts)[position])


@remembered
def _split_starts(split: Node) -> list[Size]:
    dim = _dim(split, _source(split))
    return [0, *itertools.accumulate(as_size(each.shape[dim]) for each in nodes.value(split))]


def _cut(along: Index, *boundaries: Size) -> Unproved:
    if len(along.terms) == 1 and along.terms[0][1] == 1:
        axis = along.terms[0][0]
        for boundary in boundaries:
            at = as_size(boundary - along.offset)
            if at not in (0, axis.size) and at_most(0, at) and at_most(at, axis.size):
                return Cut(axis, at)
    return Unproved()


def _cat(element: Element) -> Element:
    node = element.node
    dim, (sources, starts) = _dim(node, node), _cat_parts(node)
    outer, along, inner = element.index.around(nodes.shape(node), dim)
    at = bisect.bisect(starts, False, hi=len(sources), key=lambda s: not at_most(s, along.offset))
    if not at or not along.within(starts[at - 1], starts[at]):
        raise _cut(along, *starts[at:])
    if nodes.value(source := sources[at - 1]).is_complex() != nodes.value(node).is_complex():
        raise Unproved
    return _at(source, dim, outer, along + -starts[at - 1], inner)


@remembered
def _cat_parts(cat: Node) -> tuple[list[Node], list[Size]]:
    """Those that are not empty, and where each starts and the last one stops."""
    sources = [each for each in argument(cat, "tensors") if nodes.numel(each) != 0]
    return sources, [0, *itertools.accumulate(nodes.shape(x)[_dim(cat, cat)] for x in sources)]


def _scatter(element: Element) -> Element:
    node, base, source = element.node, _source(element.node), argument(element.node, "src")
    dim, shape = _dim(node, node), nodes.shape(node)
    is_slice = op(node) is aten.slice_scatter
    if len(nodes.shape(source)) != len(shape) - (not is_slice):
        raise Unproved
    start = _start(argument(node, "start" if is_slice else "index"), shape[dim])
    step, count = as_size(argument(node, "step") or 1), nodes.shape(source)[dim] if is_slice else 1
    written = (*shape[:dim], count, *shape[dim + 1 :])
    if product(written) != nodes.numel(source):
        raise Unproved  # broadcast
    outer, along, inner = element.index.around(shape, dim)
    (position, phase), (first, wanted) = along.divide(step), Index(start).divide(step)
    if phase.terms or not isinstance(gap := as_size(phase.offset - wanted.offset), int):
        raise Unproved
    stop = first.offset + count
    if gap or at_most(position.last + 1, first.offset) or at_most(stop, position.offset):
        return Element(base, element.index)
    if position.within(first.offset, stop):
        row = outer * count + position + -first.offset
        return Element(source, row * product(shape[dim + 1 :]) + inner)
    raise _cut(position, first.offset, stop)


_RULES: dict[Any, Callable[[Element], Element]] = {
    **dict.fromkeys((*nodes.RESHAPES, *nodes.COMPLEX_VIEWS), _in_place),
    **dict.fromkeys((aten.clone, aten.neg, prims.convert_element_type), _in_place),
    aten.mul: _unit_multiple,
    aten._conj: _conjugate,
    aten.complex: _complex,
    aten.copy: _copy,
    aten.expand: lambda element: element.operand(_source(element.node)),
    aten.permute: _permute,
    aten.repeat: _repeat,
    prims.rev: _flip,
    aten.index: _roll,
    aten.slice: _slice,
    aten.select: _slice,
    operator.getitem: _getitem,
    aten.cat: _cat,
    aten.slice_scatter: _scatter,
    aten.select_scatter: _scatter,
}
