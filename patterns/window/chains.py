"""Elementwise arithmetic on pixels, read backwards one operation at a time.

    (conv + bias + (earlier + its_bias)) / scale

is `conv` and the links `plus bias`, `plus (earlier + its_bias)` and `over scale`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.common import Coefficient
from fx_fusion._forms.form import ACTIVATION_DTYPES, Role, map_tensors, tensors_of
from fx_fusion._fusions.window.form import LinkKind, PixelOp, Pixels
from fx_fusion._torch.graphs import argument
from fx_fusion._torch.lowering import keeps_layout
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Fold
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.trails import Step, Trail, follow
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.algebra.views import Recipe, View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.readers import MATMULS
from fx_fusion.patterns.sites.site import Output
from fx_fusion.patterns.window.grid import Grid

KINDS: dict[Any, LinkKind] = {
    aten.add: "plus",
    aten.sub: "minus",
    aten.mul: "times",
    aten.div: "over",
}
MOST_LINKS = 12
_MOST_TENSORS = 4  # as large as the result, that one kernel adds up
_STORED_FROM = 3  # large tensors in a sum; see `Chains.pixels`


def lies_in_memory(node: Node) -> bool:
    """Whether Inductor stores it anyway, with the strides of its fake value."""
    while nodes.is_view(node):
        node = node.all_input_nodes[0]
    is_a_call = op(node) in (aten.convolution, *MATMULS) or op(node) is operator.getitem
    return node.op != "call_function" or is_a_call or keeps_layout(node)


def other_readers(node: Node, inner: Container[Node]) -> list[Node]:
    """What computes with its values, outside of a site."""
    found = nodes.consumers(node, lambda user: op(user) in nodes.SAME_VALUES)
    return [each for each in found if each not in inner]


@dataclass(frozen=True)
class Sum:
    """`x` and a chain. `total` is the step to the node that holds their result."""

    x: Step
    chain: tuple[PixelOp[Element], ...]
    total: Step


@dataclass
class Chains:
    """Reads the chains of one site. Earlier sites will store the nodes in `stored`."""

    grid: Grid
    dtype: torch.dtype
    stored: Container[Node]
    operands: Operands = field(init=False)

    def __post_init__(self) -> None:
        self.operands = Operands(self.dtype, self.grid.channel)

    def follow(self, start: Step | Element) -> Trail:
        return follow(start, self.stored)

    def ways(self, step: Step) -> Iterator[tuple[Step, LinkKind, Any]]:
        """The ways to read the node of `step` as one more link: from where, and with what."""
        node = step.node
        is_plain = argument(node, "alpha") in (None, 1) and not argument(node, "rounding_mode")
        if op(node) not in KINDS or not is_plain or step.sign != 1 or node in self.stored:
            return
        first, second = node.args[:2]
        pairs: Any = [(first, second), (second, first)][: 1 + (op(node) in (aten.add, aten.mul))]
        for main, other in pairs:
            if nodes.is_real(main) and nodes.numel(main) == nodes.numel(node):
                yield step.into(step.element.operand(main)), KINDS[op(node)], other

    def link(self, step: Step, kind: LinkKind, other: Any) -> tuple[PixelOp[Element], ...]:
        """None, if it changes nothing."""
        if type(other) in (int, float) and math.isfinite(other):
            is_idle = other == (kind in ("times", "over"))
            return () if is_idle else (PixelOp(kind, Coefficient((), float(other))),)
        if not nodes.is_real(other):
            raise Limit("an operand is no real tensor or finite number")
        element = step.element.operand(other)
        end = self.follow(element).exact[-1]
        is_stored = end.node in self.stored and views.is_viewable(end)
        operand = Coefficient((end,)) if is_stored else self.operands.coefficient(element)
        _, group, channel, *_ = self.grid.axes
        spans = {frozenset(x.index.axes & {group, channel}) for x in tensors_of(operand)}
        spans.discard(frozenset())
        if spans == {frozenset({group})} and all(isinstance(x, Element) for x in operand.terms):
            return (PixelOp(kind, operand, channel.size),)
        if spans - {frozenset(self.grid.index.axes & {group, channel})}:
            raise Limit("an operand varies with the channels in another way than its neighbours")
        return (PixelOp(kind, operand),)

    def has_rows(self, element: Element) -> bool:
        """Whether it is in memory, with adjacent channels."""
        node, channel = element.node, self.grid.channel
        is_adjacent = channel.size == 1 or views.memory_step(element, channel) == 1
        is_there = (node in self.stored and not keeps_layout(node)) or (
            lies_in_memory(node) and is_adjacent
        )
        return is_there and nodes.dtype(node) in ACTIVATION_DTYPES and views.is_viewable(element)

    def in_memory(self, start: Step, depth: int = 0) -> Sum | None:
        """`start` as a chain whose large tensors all have rows in memory."""
        trail = self.follow(start)
        for step in reversed(trail.steps):
            if step.sign == 1 and self.grid.is_whole(step.element) and self.has_rows(step.element):
                return Sum(step, (), step)
        for main, kind, other in self.ways(trail.end) if depth < MOST_LINKS else ():
            try:
                links = self.link(trail.end, kind, other)
            except Fold:
                raise
            except Unproved:
                continue
            added = self.large(links)
            if all(map(self.has_rows, added)) and (inner := self.in_memory(main, depth + 1)):
                fits = 1 + len(self.large(inner.chain)) + len(added) <= _MOST_TENSORS
                return Sum(inner.x, inner.chain + links, trail.end) if fits else None
        return None

    def source(self, start: Step) -> Sum:
        """`start` from memory, or else as one tensor that Inductor computes."""
        if found := self.in_memory(start):
            return found
        steps = [step for step in self.follow(start).steps if step.sign == 1]
        rank = (4, 5) if self.grid.shape[2] == 1 else (5,)
        for step in reversed(steps):
            node = step.node
            is_grid = len(nodes.shape(node)) in rank and nodes.shape(node)[1] == self.grid.shape[1]
            if is_grid and self.grid.lies_in_order(step.element):
                if lies_in_memory(node):
                    break
                return Sum(step, (), step)
        raise Limit("its input has the channels first, and Inductor reads that as it transposes")

    def large(self, chain: Any) -> list[Element]:
        return [x for x in tensors_of(chain) if self.grid.is_large(x)]

    def pixels(self, found: Sum, readers: list[Node]) -> Pixels[Element]:
        """Keeps the sum where that saves its other `readers` more than it costs.

        Two tensors are as cheap to read twice as to store and read, and are rounded once less.
        """
        total = found.total.node
        is_long = 1 + len(self.large(found.chain)) >= _STORED_FROM
        is_needed = any(op(each) is aten.convolution for each in readers)
        can = nodes.dtype(total) in ACTIVATION_DTYPES and self.grid.lies_in_order(
            found.total.element
        )
        keeps = found.chain and can and readers and (is_long or is_needed)
        return Pixels(found.x.element, found.chain, nodes.dtype(total) if keeps else None)

    def kept(self, found: Sum, result: int) -> Output:
        recipe = Recipe((self.grid.shape[0], *self.grid.shape[2:], self.grid.shape[1]))
        recipe.permute((0, 4, 1, 2, 3))
        recipe.reshape(nodes.shape(found.total.node))
        return Output(found.total.node, result, tuple(recipe.ops), is_copied=True)

    def views(self, form: Any) -> Any:
        def view(element: Element, field: Any) -> View:
            return self.grid.view(element, whole=field.role is Role.INPUT)

        return map_tensors(form, view)

    def refolded(self, fold: Fold) -> Chains:
        if fold.axis != self.grid.channel or self.grid.groups > 1:
            raise Limit("its layout is not one of pixels and channels") from None
        return replace(self, grid=replace(self.grid, groups=fold.axis.size // fold.inner))
