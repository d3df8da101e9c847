"""Quantisers: `cast(clamp?(round?(x ÷ scale)))`, or with a product, whatever reads the codes."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms import ACTIVATION_DTYPES, OPERAND_DTYPES, SATURATING_DTYPES, Codes, Operation
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Fold, Index, folded, frame
from fx_fusion.patterns.algebra.trails import Step, in_place, same_values
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.quantise.scales import Link, Operations, Peak, chain, constant, rounded

_CAST = prims.convert_element_type
_SIDES = {aten.clamp_min: "low", aten.maximum: "low", aten.clamp_max: "high", aten.minimum: "high"}


@dataclass(frozen=True)
class Given:
    """A scale that the kernel reads: `element`, which is on the chain of `factor`."""

    element: Element
    scaled: Node = field(compare=False)
    factor: Node = field(compare=False)

    def __call__(self, index: Index) -> Element:
        """The scale of the value at `index`, which may run over other axes than `element` does."""
        links, *_ = chain(Element(self.scaled, index).operand(self.factor))
        for link in links:
            if link.element.node is self.element.node:
                return link.element
        raise Limit("its scale does not follow the rows of what it quantises")


@dataclass(frozen=True)
class Quantiser:
    """`cast` holds the codes of `value`, element for element.

    With a `peak`, the steps of `codes` start from that. `peak_as_given` then reads it from memory.
    """

    cast: Node
    value: Node
    codes: Codes[Given]
    peak: Peak | None = None
    peak_as_given: Given | None = None


def quantiser_at(cast: Node) -> Quantiser:
    clamped, codes = _before_the_clamps(cast)
    step = in_place(Step(Element.whole(clamped)))[-1]
    scaled, narrow = step.node, step.into(step.element).rounded - {torch.float32}
    found = []
    if op(scaled) in (aten.mul, aten.div) and not scaled.kwargs:
        if len(narrow) > 1 or not narrow <= set(ACTIVATION_DTYPES):
            raise Limit("it scales in float64, or rounds more than once in front of the cast")
        rounding = replace(codes, rounded_to=next(iter(narrow), None))
        orders: Any = [scaled.args, scaled.args[::-1]] if op(scaled) is aten.mul else [scaled.args]
        found = [
            quantiser
            for x, factor in orders
            if nodes.is_real(x) and nodes.shape(x) == nodes.shape(scaled)
            if (quantiser := _scaled_by(cast, scaled, x, factor, rounding))
        ]
    if found:
        return max(found, key=lambda each: each.peak is not None)
    if codes.low is None and codes.high is None:
        raise Unproved("it has neither a scale nor a clamp")
    return Quantiser(cast, clamped, replace(codes, given=1.0, multiply=True))


def _before_the_clamps(cast: Node) -> tuple[Node, Codes[Any]]:
    dtype, node = nodes.dtype(cast), same_values(cast.all_input_nodes[0])
    codes = Codes[Any](dtype, saturate=dtype in SATURATING_DTYPES)
    while _keeps_its_kind(node):
        number = constant(node.args[1]) if len(node.args) == 2 else None
        if (side := _SIDES.get(op(node))) and number is not None and getattr(codes, side) is None:
            bound: Any = rounded(number, nodes.dtype(node))
            if codes.to_integer and not bound.is_integer():
                raise Limit("it clamps to a fraction, and then rounds to an integer")
            codes = replace(codes, **{side: bound})
        elif node.target is aten.round.default:
            codes = replace(codes, to_integer=True)
        elif (op(node), number, dtype) != (aten.add, 0, torch.int8):  # a zero point of zero
            break
        node = same_values(node.all_input_nodes[0])
    low, high = replace(codes, saturate=False).bounds
    if not low < high:
        raise Unproved("its clamp leaves no range")
    return node, codes


def _keeps_its_kind(node: Node) -> bool:
    source: Any = node.args[0] if node.args else None
    if node.kwargs or not nodes.is_real(source) or nodes.dtype(node) not in ACTIVATION_DTYPES:
        return False
    return (nodes.dtype(source), nodes.shape(source)) == (nodes.dtype(node), nodes.shape(node))


def _scaled_by(
    cast: Node, scaled: Node, x: Node, factor: Any, codes: Codes[Any]
) -> Quantiser | None:
    """As eager mode does, a GPU divides by a number or a host tensor through its reciprocal."""
    multiply, on_gpu = op(scaled) is aten.mul, nodes.value(scaled).is_cuda
    value = same_values(x)
    if not nodes.covers(nodes.dtype(scaled), nodes.dtype(value)):
        return None
    if not isinstance(factor, Node) and (number := constant(factor)):
        number = 1 / number if on_gpu and not multiply else number
        return Quantiser(cast, value, replace(codes, given=number, multiply=multiply or on_gpu))
    if not nodes.is_real(factor):
        return None
    last: Operations = ()
    if nodes.value(factor).device != nodes.value(scaled).device:
        last, multiply = (() if multiply else (Operation("reciprocal"),)), True
    elif on_gpu and not nodes.covers(nodes.dtype(scaled), nodes.dtype(factor)):
        last = (Operation("round", nodes.dtype(scaled)),)  # a scale of no dimensions is narrowed
    codes = replace(codes, multiply=multiply)

    if found := _from_the_peak(scaled, x, factor):
        link, peak = found
        codes = replace(codes, steps=link.operations + last)
        return Quantiser(cast, peak.source, codes, peak, Given(link.element, scaled, factor))
    whole = Element.whole(scaled)
    links = [link for link in chain(whole.operand(factor))[0] if _is_readable(link.element)]
    if nodes.depends([factor], [in_place(Step(Element.whole(x)))[-1].node]):
        if op(scaled) is aten.div or nodes.shape(factor) != nodes.shape(x):
            raise Limit("its scale is computed from the values in a way that the kernels lack")
        return None
    if not links or (
        len(whole.index.axes) > 1 and links[-1].element.index.axes == whole.index.axes
    ):
        return None
    given = Given(links[-1].element, scaled, factor)
    return Quantiser(cast, value, replace(codes, steps=links[-1].operations + last, given=given))


def _from_the_peak(scaled: Node, x: Node, factor: Node) -> tuple[Link, Peak] | None:
    """The last link of the factor's chain, if that is the peak of the run that holds `x`."""
    axes = frame(nodes.shape(scaled))
    links, peak, obstacle = chain(Element(scaled, Index.over(axes)).operand(factor))
    if isinstance(obstacle, Fold) and obstacle.axis == axes[-1]:  # a scale for each group
        axes = folded(axes, obstacle)
        links, peak, _ = chain(Element(scaled, Index.over(axes)).operand(factor))
    if peak is None or nodes.numel(peak.source) != nodes.numel(x):
        return None
    within = Index.over([axis for axis in axes if axis not in peak.run.axes])
    if peak.run * peak.width + within != Index.over(axes) or within.last + 1 != peak.width:
        return None
    is_same = peak.source is same_values(x) or _lost_its_rounding(x, peak.source)
    return (links[-1], peak) if is_same else None


def _lost_its_rounding(x: Node, value: Node) -> bool:
    """Of a cast down to `value` and up again, torch 2.11 leaves a cast that changes nothing."""
    casts = [each for each in nodes.origins(x, nodes.SAME_VALUES) if op(each) is _CAST]
    is_idle = any(nodes.dtype(each) == nodes.dtype(each.all_input_nodes[0]) for each in casts)
    return (
        is_idle and op(value) is _CAST and same_values(value.all_input_nodes[0]) is same_values(x)
    )


def _is_readable(element: Element) -> bool:
    return nodes.dtype(element.node) in OPERAND_DTYPES and views.is_viewable(element)
