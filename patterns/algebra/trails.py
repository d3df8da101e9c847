"""Follows an element of a tensor back through the ops that only move data."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch.fx import Node

from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.moves import RULES, sign_of
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op

Rounded = frozenset[torch.dtype]


class _Rounds(Protocol):
    @property
    def rounded(self) -> Rounded: ...


def roundings(*proved: _Rounds) -> Rounded:
    """All the dtypes that a value passed through, given the steps, terms or matches behind it."""
    return Rounded().union(*(each.rounded for each in proved))


@dataclass(frozen=True)
class Step:
    """An element, and the sign and the roundings on the way to it.

    A proof that goes on from a step carries them along, so none has to be noted by hand.
    """

    element: Element
    sign: int = 1
    rounded: Rounded = frozenset()

    @property
    def node(self) -> Node:
        return self.element.node

    def into(self, operand: Element) -> Step:
        """From a computation, whose result was rounded, on to an element that it reads."""
        return Step(operand, 1, self.rounded | {nodes.dtype(self.node)})

    def substitute(self, axis: Axis, value: Index) -> Step:
        return replace(self, element=self.element.substitute(axis, value))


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


def follow(
    start: Element | Step, stops: Container[Node] = (), *, past: Node | None = None
) -> Trail:
    """Goes back to a computation, or to one of `stops` other than `past`.

    With `x` of shape [S, 8] in float32, and axes `s < S` and `c < 4`:

        a, b = x.split(4, -1)
        y = cat([-b, a], -1).bfloat16()

    `y` at `8·s + c` leads through the cat, `-b` and `b` to `x` at `8·s + c + 4`, with the sign −1
    and a rounding to bfloat16. For `c < 8` the trail would end at the cat, with a `Cut` at 4.
    """
    steps = [start if isinstance(start, Step) else Step(start)]
    node = start.node
    while (rule := RULES.get(op(node))) and len(steps) <= nodes.HORIZON:
        if (node in stops and node is not past) or nodes.is_in_a_series(node):
            break
        last = steps[-1]
        try:
            element, rounded = rule(last.element), last.rounded
        except Unproved as obstacle:
            return Trail(tuple(steps), obstacle.kept())
        if nodes.dtype(element.node) != (dtype := nodes.dtype(node)):
            if not (nodes.is_float(node) and nodes.is_float(element.node)):
                break
            if not nodes.covers(dtype, nodes.dtype(element.node)):
                rounded |= {dtype}
        steps.append(Step(element, last.sign * sign_of(last.element), rounded))
        node = element.node
    return Trail(tuple(steps))


def common_steps(trails: Sequence[Trail]) -> Iterator[list[Step]]:
    """For each node that is on all of the trails, nearest first, its step on each."""
    by_node = [{step.node: step for step in trail.steps} for trail in trails]
    for node in by_node[0]:
        if all(node in steps for steps in by_node):
            yield [steps[node] for steps in by_node]


def in_place(start: Step) -> list[Step]:
    """The steps to those real tensors that have each element at the same row-major position."""
    steps = itertools.takewhile(lambda step: nodes.is_real(step.node), follow(start).steps)
    return [
        step
        for step in steps
        if step.sign == 1 and step.element.index == start.element.index
        if nodes.numel(step.node) == nodes.numel(start.node)
    ]


def same_values(node: Node) -> Node:
    """The node before its reshapes, copies and exact casts."""
    return [step.node for step in in_place(Step(Element.whole(node))) if not step.rounded][-1]
