"""For each op that only moves data, where an element of its result comes from."""

import bisect
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Cut, Index, flatten
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import Size, as_size, at_most, product, remembered


def sign_of(element: Element) -> int:
    node, target = element.node, op(element.node)
    if target is aten._conj:
        return -1 if element.index.offset % 2 else 1
    return -1 if target is aten.neg or (target is aten.mul and node.args[1] == -1) else 1


def only_moves(node: Node) -> bool:
    """Whether its rule leads to the very same bits."""
    is_move = op(node) in RULES and (nodes.is_view(node) or op(node) is aten.clone)
    return is_move and op(node) not in (aten.view.dtype, aten._conj, *nodes.COMPLEX_VIEWS)


def _source(node: Node) -> Node:
    source = node.args[0]
    if not isinstance(source, Node) or not (nodes.is_tensor(source) or op(source) in nodes.SLICES):
        raise Unproved("its source is no strided tensor")
    return source


def _dim(node: Node, source: Node) -> int:
    return argument(node, "dim") % max(nodes.value(source).dim(), 1)


def _in_place(element: Element) -> Element:
    """For the ops that leave each element at its row-major position."""
    node, source = element.node, _source(element.node)
    reinterprets = node.target is aten.view.dtype and nodes.dtype(node) != nodes.dtype(source)
    widens = op(node) in nodes.COPIES and len(nodes.shape(node)) != len(nodes.shape(source))
    if reinterprets or widens:
        raise Unproved("it reinterprets bits, or parts complex numbers")
    return Element(source, element.index)


def _unit_multiple(element: Element) -> Element:
    factor = element.node.args[1]
    if type(factor) not in (int, float) or factor not in (1, -1):
        raise Unproved("it multiplies by more than a sign")
    return Element(_source(element.node), element.index)


def _part_of_complex(element: Element) -> tuple[Index, int]:
    position, part = element.index.divide(2)
    if part.terms or not isinstance(element.index.offset, int):
        raise Unproved("the index covers both parts of a complex number")
    return position, part.offset


def _conjugate(element: Element) -> Element:
    _part_of_complex(element)
    return Element(_source(element.node), element.index)


def _complex(element: Element) -> Element:
    position, part = _part_of_complex(element)
    source: Any = element.node.args[part]
    if nodes.shape(source) != nodes.shape(element.node)[:-1]:
        raise Unproved("a part of the complex number is broadcast")
    return Element(source, position)


def _copy(element: Element) -> Element:
    source: Any = element.node.args[1]
    if not nodes.is_tensor(source):
        raise Unproved("it copies a number")
    mine, theirs = nodes.value(element.node), nodes.value(source)
    if theirs.dim() > mine.dim():
        raise Unproved("it copies from more dimensions")
    if mine.device != theirs.device or mine.is_complex() != theirs.is_complex():
        raise Unproved("it copies between devices, or between real and complex")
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
            raise Unproved("the index runs along a flipped dimension")
        parts[dim] = Index(as_size(shape[dim] - 1 - parts[dim].offset))
    return Element(_source(node), flatten(parts, shape))


def _roll(element: Element) -> Element:
    """`roll` arrives as `x[..., (arange(size) + shift) % size]`."""
    node, source = element.node, _source(element.node)
    *skipped, positions = argument(node, "indices")
    if any(skipped) or op(positions) is not aten.fmod or nodes.is_tensor(positions.args[1]):
        raise Unproved("it gathers by positions that are no roll")
    shifted, size = positions.args
    if op(shifted) is not aten.add or op(shifted.args[0]) is not prims.iota:
        raise Unproved("the positions are no shifted range")
    (count, shift), dim, shape = shifted.args, len(skipped), nodes.shape(source)
    if (argument(count, "start"), argument(count, "step"), argument(shifted, "alpha")) != (0, 1, 1):
        raise Unproved("the positions do not count up from 0")
    if nodes.is_tensor(shift) or {nodes.dtype(count), nodes.dtype(positions)} != {torch.int64}:
        raise Unproved("the positions are no int64 with a number for a shift")
    if nodes.shape(node) != shape or as_size(size) != shape[dim] or not at_most(0, as_size(shift)):
        raise Unproved("it does not roll a whole dimension")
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
    raise Unproved("it is not known from which end the slice starts")


def _slice(element: Element) -> Element:
    node, source = element.node, _source(element.node)
    dim = _dim(node, source)
    given = argument(node, "start" if op(node) is aten.slice else "index")
    step = as_size(argument(node, "step") or 1)
    return _window(element, source, dim, _start(given, nodes.shape(source)[dim]), step)


def _getitem(element: Element) -> Element:
    parts, position = _source(element.node), element.node.args[1]
    if op(parts) not in nodes.SLICES or not isinstance(position, int) or position < 0:
        raise Unproved("it picks no part of a split")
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
    return Unproved("the index crosses an edge at which it cannot be cut")


def _cat(element: Element) -> Element:
    node = element.node
    dim, (sources, starts) = _dim(node, node), _cat_parts(node)
    outer, along, inner = element.index.around(nodes.shape(node), dim)
    at = bisect.bisect(starts, False, hi=len(sources), key=lambda s: not at_most(s, along.offset))
    if not at or not along.within(starts[at - 1], starts[at]):
        raise _cut(along, *starts[at:])
    if nodes.value(source := sources[at - 1]).is_complex() != nodes.value(node).is_complex():
        raise Unproved("it joins real and complex tensors")
    return _at(source, dim, outer, along + -starts[at - 1], inner)


@remembered
def _cat_parts(cat: Node) -> tuple[list[Node], list[Size]]:
    """Those that are not empty, and where each starts and the last one stops."""
    sources = [each for each in argument(cat, "tensors") if nodes.numel(each) != 0]
    return sources, [0, *itertools.accumulate(nodes.shape(x)[_dim(cat, cat)] for x in sources)]


def _scatter(element: Element) -> Element:
    """Whether the element was written, or lies beside what was.

    After `y[1::2] = src`, with 4 values in `src` and `i < 4`, the step 2 divides a place into a
    position and a phase. `2·i + 1` has the start's phase, and is `src` at `i`. `2·i` has another,
    and is the old `y`. For `i < 8`, `i` itself has no one phase, and cannot be followed.
    """
    node, base, source = element.node, _source(element.node), argument(element.node, "src")
    dim, shape = _dim(node, node), nodes.shape(node)
    is_slice = op(node) is aten.slice_scatter
    if len(nodes.shape(source)) != len(shape) - (not is_slice):
        raise Unproved("what is written has other dimensions")
    start = _start(argument(node, "start" if is_slice else "index"), shape[dim])
    step, count = as_size(argument(node, "step") or 1), nodes.shape(source)[dim] if is_slice else 1
    written = (*shape[:dim], count, *shape[dim + 1 :])
    if product(written) != nodes.numel(source):
        raise Unproved("what is written is broadcast")
    outer, along, inner = element.index.around(shape, dim)
    (position, phase), (first, wanted) = along.divide(step), Index(start).divide(step)
    if phase.terms or not isinstance(gap := as_size(phase.offset - wanted.offset), int):
        raise Unproved("the index covers both written and skipped places")
    stop = first.offset + count
    if gap or at_most(position.last + 1, first.offset) or at_most(stop, position.offset):
        return Element(base, element.index)
    if position.within(first.offset, stop):
        row = outer * count + position + -first.offset
        return Element(source, row * product(shape[dim + 1 :]) + inner)
    raise _cut(position, first.offset, stop)


RULES: dict[Any, Callable[[Element], Element]] = {
    **dict.fromkeys((*nodes.RESHAPES, *nodes.COMPLEX_VIEWS, aten.view.dtype), _in_place),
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
