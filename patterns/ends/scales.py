"""A quantiser's scale, as operations on one number: a group's largest magnitude, or a given one.

Each operation is the one that eager mode runs on the graph's device, with its rounding.
"""

import itertools
import math
import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.sink import Operation
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index
from fx_fusion.patterns.algebra.trails import Step, follow, same_values
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.literals import literal, rounded
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.norm.statistics import trailing_width

Operations = tuple[Operation[View], ...]
_MOST_OPERATIONS = 16
_BOTH = frozenset({1, -1})


@dataclass(frozen=True)
class Link:
    """`operations` lead from `element` to the start of its chain."""

    element: Element
    operations: Operations


@dataclass(frozen=True)
class Peak:
    """`element` is the largest magnitude in run number `run` of `source`, which is `width` long."""

    element: Element
    source: Node
    run: Index
    width: Size
    reductions: frozenset[Node]


def chain(element: Element) -> tuple[list[Link], Peak | None, Unproved | None]:
    """From `element` back to a peak, or as far as it goes, and what stopped it there.

    For `(x.abs().amax(-1) / 448).float()` in bfloat16, the last link is the `amax`. Its operations
    are a division by 448, which on a GPU is a product, and a rounding to bfloat16.
    """
    links = [Link(element, ())]
    while len(links[-1].operations) < _MOST_OPERATIONS:
        trail = follow(links[-1].element)
        for later, step in itertools.pairwise(trail.steps):
            dtype = nodes.dtype(later.node)
            is_exact = nodes.covers(dtype, nodes.dtype(step.node))
            if step.sign != 1 or not nodes.is_real(step.node) or dtype not in ACTIVATION_DTYPES:
                return links, None, None
            own = () if is_exact else rounding(dtype)
            links.append(Link(step.element, own + links[-1].operations))
        end = links[-1].element
        if peak := peak_at(end):
            return links, peak, None
        if not (found := operation_at(end.node)):
            return links, None, trail.obstacle
        source, operations = found
        links.append(Link(end.operand(source), operations + links[-1].operations))
    return links, None, None


def constant(value: Any) -> float | None:
    """A number, or a tensor that is filled with one."""
    if op(value) is nodes.prims.convert_element_type and constant(value.args[0]) == 0:
        return 0.0  # Inductor folds this cast, but not for every symbolic size
    if op(value) is aten.full and nodes.is_tensor(value):
        return None if (number := literal(value)) is None else float(number)
    return float(value) if type(value) in (int, float) and math.isfinite(value) else None


def rounding(dtype: torch.dtype) -> Operations:
    return () if dtype == torch.float32 else (Operation("round", dtype),)


def operation_at(node: Node) -> tuple[Node, Operations] | None:
    """The one tensor that the node reads, and what it does to it."""
    if node.kwargs or nodes.dtype(node) not in ACTIVATION_DTYPES:
        return None
    dtype, on_gpu = nodes.dtype(node), nodes.value(node).is_cuda
    arguments: Any = node.args
    if op(node) is aten.reciprocal:
        source, operation = arguments[0], Operation[View]("reciprocal")
    elif op(node) in KINDS and len(arguments) == 2:
        is_swapped = _number(arguments[1], node) is None
        source, other = arguments[::-1] if is_swapped else arguments
        if (number := _number(other, node)) is None:
            return None
        operation = Operation(
            "under" if is_swapped and op(node) is aten.div else KINDS[op(node)], number
        )
        is_from_the_host = not isinstance(other, Node) or not nodes.value(other).is_cuda
        if operation.kind == "over" and on_gpu and is_from_the_host and number:
            operation = Operation("times", _reciprocal(number))
    else:
        return None
    if not nodes.is_real(source) or nodes.dtype(source) != dtype:
        return None
    return (
        (source, (operation, *rounding(dtype))) if nodes.value(source).is_cuda == on_gpu else None
    )


def _number(value: Any, reader: Node) -> float | View | None:
    dtype = nodes.dtype(reader)
    if (number := constant(value)) is not None:
        is_a_tensor = isinstance(value, Node) and (nodes.value(value).is_cuda or nodes.shape(value))
        is_narrowed = is_a_tensor or (op(reader) is aten.add and nodes.value(reader).is_cpu)
        return rounded(number, dtype) if is_narrowed else number
    return float_input(value)


def float_input(value: Any) -> View | None:
    """The scalar input that a Python float becomes under `dynamic=True`, or its negative."""
    if not nodes.is_real(value) or nodes.shape(value):
        return None
    given = follow(Element.whole(value)).end
    is_negated = op(given.node) is aten.mul and constant(given.node.args[0]) == -1
    node: Any = given.node.args[1] if is_negated else given.node
    is_a_float = (
        nodes.is_real(node) and nodes.dtype(node) == torch.float64 and node.op == "placeholder"
    )
    is_plain = is_a_float and nodes.value(node).is_cpu and given.sign == 1 and not nodes.shape(node)
    if not is_plain or not given.rounded <= {torch.float32}:
        return None
    return View(node, ((aten.neg.default, ()),) * is_negated, ())


def _reciprocal(number: float | View) -> float | View:
    if isinstance(number, View):
        return replace(number, ops=(*number.ops, (aten.reciprocal.default, ())))
    return 1 / number


KINDS: dict[Any, Any] = {
    aten.mul: "times",
    aten.div: "over",
    aten.add: "plus",
    **dict.fromkeys((aten.clamp_min, aten.maximum), "at_least"),
    **dict.fromkeys((aten.clamp_max, aten.minimum), "at_most"),
}


def peak_at(element: Element) -> Peak | None:
    """`amax(abs(x))`, or the larger of `amax(x)` and `−amin(x)`."""
    found = _extremes(Step(element), depth=4)
    if found and {sign for signs, _ in found for sign in signs} == _BOTH:
        first, *others = (peak for _, peak in found)
        same = {(p.source, p.run, p.width) for p in others} <= {
            (first.source, first.run, first.width)
        }
        reductions = first.reductions.union(*(peak.reductions for peak in others))
        return replace(first, element=element, reductions=reductions) if same else None
    return None


def _extremes(start: Step, depth: int) -> list[tuple[frozenset[int], Peak]] | None:
    """`start` as the largest of zero and some reductions, each with the signs of `x` it covers."""
    step = follow(start).end
    node, sign = step.node, step.sign
    if step.rounded or not depth or not nodes.is_real(node):
        return None
    if op(node) in ((aten.maximum, aten.clamp_min) if sign > 0 else (aten.minimum, aten.clamp_max)):
        parts: Any = [each for each in node.args if constant(each) != 0]
        if not all(
            nodes.is_real(each) and nodes.dtype(each) == nodes.dtype(node) for each in parts
        ):
            return None
        found = [_extremes(Step(step.element.operand(each), sign), depth - 1) for each in parts]
        return None if None in found else [each for part in found for each in part or ()]
    if op(node) is aten.abs and sign > 0:  # its other sign cannot exceed the other extreme
        if not nodes.is_real(source := argument(node, "self")):
            return None
        inner = step.element.operand(source)
        either = (_reduction(follow(Step(inner, each)).end) for each in (1, -1))
        return next(filter(None, either), None)
    return _reduction(step)


def _reduction(step: Step) -> list[tuple[frozenset[int], Peak]] | None:
    call: Any = step.node
    if op(call) is operator.getitem and call.args[1] == 0:
        call = call.args[0]
    kinds = (aten.amax, aten.max) if step.sign > 0 else (aten.amin, aten.min)
    if step.rounded or op(call) not in kinds or len(call.all_input_nodes) != 1:
        return None
    source, dims = argument(call, "self"), argument(call, "dim")
    dims = [dims] if isinstance(dims, int) else dims or range(nodes.value(source).dim())
    if not nodes.is_real(source) or (width := trailing_width(source, dims)) is None:
        return None
    signs, source = frozenset({step.sign}), same_values(source)
    if op(source) is aten.abs and step.sign > 0 and nodes.is_real(argument(source, "self")):
        signs, source = _BOTH, same_values(argument(source, "self"))
    return [(signs, Peak(step.element, source, step.element.index, width, frozenset({call})))]
