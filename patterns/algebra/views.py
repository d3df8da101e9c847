"""Turns an element back into a tensor: the views of its node that have given axes as dimensions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fx_fusion._forms.form import Role, map_tensors
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index, frame
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.sizes import (
    Size,
    as_size,
    as_stride,
    at_most,
    product,
    quotient,
    times,
)

Op = tuple[Any, tuple[Any, ...]]  # a target, and its arguments after the tensor


@dataclass(frozen=True)
class View:
    node: Node
    ops: tuple[Op, ...]
    shape: tuple[Size, ...]

    @staticmethod
    def whole(node: Node) -> View:
        return View(node, (), nodes.shape(node))


class Recipe:
    """A chain of view ops, without those that would do nothing."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.shape = tuple(shape)
        self.ops: list[Op] = []
        self._before_reshape = self.shape

    def reshape(self, shape: Sequence[Size]) -> None:
        if self.ops and self.ops[-1][0] is aten.reshape.default:
            self.ops.pop()
            self.shape = self._before_reshape
        if tuple(shape) != self.shape:
            self._before_reshape, self.shape = self.shape, tuple(shape)
            self.ops.append((aten.reshape.default, (self.shape,)))

    def slice(self, dim: int, start: Size, count: Size, step: int = 1) -> None:
        if count != self.shape[dim]:
            stop = as_size(start + (count - 1) * step + 1)
            self.ops.append((aten.slice.Tensor, (dim, start, stop, *([step] if step > 1 else []))))
            self.shape = (*self.shape[:dim], count, *self.shape[dim + 1 :])

    def permute(self, order: Sequence[int]) -> None:
        """Only moves dimensions past each other if a reshape could not."""
        wide = [dim for dim in order if self.shape[dim] != 1]
        shape = tuple(self.shape[dim] for dim in order)
        if wide == sorted(wide):
            self.reshape(shape)
        else:
            self.ops.append((aten.permute.default, (tuple(order),)))
            self.shape = shape


def view(element: Element, axes: Sequence[Axis], *, rank: int = 0) -> View:
    """Axes that the element does not depend on have size 1. Leading ones go, down to `rank`.

    The element may take the last axis in runs.
    """
    node, used = element.node, element.index.axes
    if runs := [
        each for each in used - set(axes) if axes and each.name == axes[-1].in_runs(1).name
    ]:
        axes = [*axes[:-1], *runs]
    if not used <= set(axes):
        raise Unproved("it varies along an axis that the kernel does not have")
    recipe = Recipe(nodes.shape(node))
    if nodes.value(node).is_complex():
        recipe.ops.append((aten.view_as_real.default, ()))
    parts = _one_axis_a_dimension(recipe, element.index)
    for dim, part in enumerate(parts):
        axis, step = part.terms[0] if part.terms else (Axis("", 1), 1)
        if not isinstance(step, int):
            raise Unproved("its step is symbolic")
        recipe.slice(dim, part.offset, axis.size, step)
    place = {dim: axes.index(part.terms[0][0]) for dim, part in enumerate(parts) if part.terms}
    recipe.permute(sorted(range(len(parts)), key=lambda dim: place.get(dim, -1)))
    shape = [axis.size if axis in used else 1 for axis in axes]
    while len(shape) > rank and shape[0] == 1:
        shape.pop(0)
    recipe.reshape(shape)
    return View(node, tuple(recipe.ops), recipe.shape)


def of_form(form: Any, axes: Sequence[Axis]) -> Any:
    """A form of elements as one of views. Its inputs keep all of the axes."""
    return map_tensors(
        form, lambda x, field: view(x, axes, rank=len(axes) * (field.role is Role.INPUT))
    )


def is_viewable(element: Element) -> bool:
    tensor = nodes.value(element.node)
    try:
        view(element, [axis for axis, _ in element.index.terms])
    except Unproved:
        return False
    # The fake conjugate of a Python number does not say that it is one.
    return not (tensor.is_conj() or tensor.is_neg() or nodes.op(element.node) is aten._conj)


def memory_step(element: Element, axis: Axis) -> Size | None:
    """The stride along `axis`, if it is known."""
    tensor = nodes.value(element.node)
    strides = [as_stride(stride) for stride in tensor.stride()]
    if tensor.is_complex():
        strides = [*(times(stride, 2) for stride in strides), 1]
    try:
        parts = element.index.unflatten(nodes.shape(element.node))
    except Unproved:
        return None
    pairs = zip(parts, strides, strict=True)
    return as_size(sum(times(part.step(axis), stride) for part, stride in pairs))


def lies_densely(node: Node, index: Index, order: Sequence[Axis]) -> bool:
    """Whether `node`, which `index` covers, fills its storage with these axes, outermost first."""
    element, steps = Element(node, index), Index.over(order).terms
    return all(
        memory_step(element, axis) == step for axis, step in steps
    ) and nodes.fills_its_storage(node)


def is_row_major(node: Node) -> bool:
    axes = frame(nodes.shape(node))
    return lies_densely(node, Index.over(axes), axes)


def is_dense(node: Node, order: Sequence[int]) -> bool:
    """Whether it has no gaps, with these dimensions from the outermost in memory."""
    axes = frame(nodes.shape(node))
    whole, steps = Element(node, Index.over(axes)), Index.over([axes[dim] for dim in order]).terms
    return all(memory_step(whole, axis) == step for axis, step in steps)


def extent(element: Element) -> Size:
    """How many different values the element takes."""
    return product(axis.size for axis in element.index.axes)


def _one_axis_a_dimension(recipe: Recipe, index: Index) -> list[Index]:
    """Merges the dimensions that share an axis, then splits those that hold several."""
    dims: list[tuple[Size, Index]] = []
    size = 1
    for position, each in reversed(list(enumerate(recipe.shape))):
        size = times(size, each)
        try:
            outer, inner = index.divide(size) if position else (Index(), index)
        except Unproved:
            continue
        if not outer.axes & inner.axes:
            dims.insert(0, (size, inner))
            index, size = outer, 1
    dim = 0
    while dim < len(dims):
        size, part = dims[dim]
        if len(part.terms) > 1:
            axis, step = max(part.terms, key=functools.cmp_to_key(_compare_steps))
            if quotient(size, step) is None:
                whole = times(step, axis.size)
                if not at_most(part.offset + whole, size):
                    raise Unproved("it runs past the end of a dimension")
                recipe.reshape([each for each, _ in dims])
                recipe.slice(dim, part.offset, whole)
                size, part = whole, Index(0, part.terms)
            outer, inner = part.divide(step)
            if outer.axes != {axis}:
                raise Unproved("its axes overlap")
            dims[dim : dim + 1] = [(quotient(size, step), outer), (step, inner)]
        dim += 1
    recipe.reshape([size for size, _ in dims])
    return [part for _, part in dims]


def _compare_steps(first: tuple[Axis, Size], second: tuple[Axis, Size]) -> int:
    is_multiple = quotient(first[1], second[1]) is not None
    return 1 if is_multiple or at_most(second[1], first[1]) else -1
