"""Quantisers: `cast(clamp?(round?(x ÷ scale)))`, or with a product, whatever reads the codes."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES, OPERAND_DTYPES
from fx_fusion._forms.sink import E2M1, SATURATING_DTYPES, Codes, Operation
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Fold, Index, folded, frame
from fx_fusion.patterns.algebra.trails import Rounded, Step, in_place, same_values
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.formulas import formula
from fx_fusion.patterns.ends.nibbles import may_pack, nibbles_at
from fx_fusion.patterns.ends.roundings import lost_its_rounding
from fx_fusion.patterns.ends.scales import (
    Link,
    Operations,
    Peak,
    chain,
    constant,
    float_input,
    rounded,
)
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op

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

    With a `peak`, the steps of `codes` start from that. `as_given` then has the same codes with
    each node between the peak and the factor for a given scale, the nearest first.
    """

    cast: Node
    value: Node
    codes: Codes[Given | View]
    peak: Peak | None = None
    as_given: tuple[Codes[Given | View], ...] = ()
    scaled: Node | None = None


def quantiser_at(cast: Node) -> Quantiser:
    if may_pack(cast):
        encoded, nibbles = nibbles_at(cast)
        last, codes = _before_the_clamps(encoded, Codes(E2M1, nibbles=nibbles))
    else:
        dtype = nodes.dtype(cast)
        last, codes = _before_the_clamps(
            cast.all_input_nodes[0], Codes(dtype, saturate=dtype in SATURATING_DTYPES)
        )
    scaled, found = last.node, []
    narrow = last.into(last.element).rounded - {torch.float32}
    if op(scaled) in (aten.mul, aten.div) and not scaled.kwargs:
        orders: Any = [scaled.args, scaled.args[::-1]] if op(scaled) is aten.mul else [scaled.args]
        found = [
            quantiser
            for x, factor in orders
            if nodes.is_real(x) and nodes.shape(x) == nodes.shape(scaled)
            if (quantiser := _scaled_by(cast, scaled, x, factor, _rounding_to(narrow, codes)))
        ]
    if found:
        return max(found, key=lambda each: each.peak is not None)
    if codes.nibbles or (codes.low is None and codes.high is None):
        raise Unproved("it has neither a scale nor a clamp")
    unscaled = replace(_rounding_to(last.rounded, codes), given=1.0, multiply=True)
    return Quantiser(cast, scaled, unscaled)


def _rounding_to(dtypes: Rounded, codes: Codes[Any]) -> Codes[Any]:
    if len(dtypes) > 1 or not dtypes <= set(ACTIVATION_DTYPES):
        raise Limit("it scales in float64, or rounds more than once in front of the cast")
    return replace(codes, rounded_to=next(iter(dtypes), None))


def _before_the_clamps(encoded: Node, codes: Codes[Any]) -> tuple[Step, Codes[Any]]:
    """A 16-bit clamp runs in float32. Rounding after it is as rounding its input and its bounds."""
    step = in_place(Step(Element.whole(encoded)))[-1]
    while _keeps_its_kind(node := step.node):
        number = constant(node.args[1]) if len(node.args) == 2 else None
        side = _SIDES.get(op(node))
        if side and number is not None and _is_open(codes, side, number):
            bound: Any = functools.reduce(rounded, (nodes.dtype(node), *step.rounded), number)
            if codes.to_integer and not bound.is_integer():
                raise Limit("it clamps to a fraction, and then rounds to an integer")
            codes = replace(codes, **{side: bound})
        elif side and (given := _variable_bound(step, codes)) and _is_open(codes, side, given):
            codes = replace(codes, **{side: given})
        elif (
            node.target is aten.round.default
            and step.rounded <= {nodes.dtype(node)}
            and not codes.nibbles
        ):
            codes = replace(codes, to_integer=True)
        elif (op(node), number, codes.dtype) != (aten.add, 0, torch.int8):  # a zero point of zero
            break
        step = in_place(replace(step, element=Element.whole(node.all_input_nodes[0])))[-1]
    low, high = replace(codes, saturate=False).bounds
    if not low < high:
        raise Unproved("its clamp leaves no range")
    return step, codes


def _is_open(codes: Codes[Any], side: str, bound: Any) -> bool:
    """The kernel clamps from below first. Bounds in tensors may cross, and then that matters."""
    is_in_order = codes.low is None or not any(isinstance(x, View) for x in (codes.low, bound))
    return getattr(codes, side) is None and is_in_order


def _variable_bound(clamp: Step, codes: Codes[Any]) -> Any:
    """From torch 2.16, a float that may change reaches the clamp in a tensor."""
    is_exact = nodes.dtype(clamp.node) == torch.float32 and not (clamp.rounded or codes.to_integer)
    return float_input(clamp.node.args[-1]) if is_exact and codes.dtype.is_floating_point else None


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

    def given(link: Link) -> Codes[Given | View]:
        return replace(
            codes, steps=link.operations + last, given=Given(link.element, scaled, factor)
        )

    if found := _from_the_peak(scaled, x, factor):
        links, peak = found
        dynamic = replace(codes, steps=links[-1].operations + last)
        return Quantiser(cast, peak.source, dynamic, peak, tuple(map(given, links)), scaled)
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
    # If Inductor computes the scale for its other readers, with its own roundings, we read that.
    exact = [link for link in links if all(each.kind != "round" for each in link.operations)]
    is_stored = exact and not nodes.is_elementwise(exact[-1].element.node)
    return Quantiser(cast, value, given(exact[-1] if is_stored else links[0]))


def to_a_peak(element: Element) -> tuple[list[Link], Peak | None, Unproved | None]:
    """As `chain`. If that ends elsewhere, one link may still have a whole formula."""
    links, peak, obstacle = chain(element)
    if peak or isinstance(obstacle, Fold):
        return links, peak, obstacle
    try:
        operations, peak = formula(element)
    except Unproved as other:
        return links, None, other.kept()
    return [Link(peak.element, operations)], peak, None


def _from_the_peak(scaled: Node, x: Node, factor: Node) -> tuple[list[Link], Peak] | None:
    """The factor's chain, if it ends in the peak of the run that holds `x`."""
    axes = frame(nodes.shape(scaled))
    links, peak, obstacle = to_a_peak(Element(scaled, Index.over(axes)).operand(factor))
    if isinstance(obstacle, Fold) and obstacle.axis == axes[-1]:  # a scale for each group
        axes = folded(axes, obstacle)
        links, peak, _ = to_a_peak(Element(scaled, Index.over(axes)).operand(factor))
    if peak is None or nodes.numel(peak.source) != nodes.numel(x):
        return None
    within = Index.over([axis for axis in axes if axis not in peak.run.axes])
    if peak.run * peak.width + within != Index.over(axes) or within.last + 1 != peak.width:
        return None
    is_same = peak.source is same_values(x) or lost_its_rounding(x, peak.source)
    return (links, peak) if is_same else None


def _is_readable(element: Element) -> bool:
    return nodes.dtype(element.node) in OPERAND_DTYPES and views.is_viewable(element)
