"""The denominators of norms: `sqrt(mean(x²) + eps)`, its centred form, and the L2 length."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.common import NormKind
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index, frame
from fx_fusion.patterns.algebra.polynomial import Expansion, Term
from fx_fusion.patterns.algebra.trails import (
    Rounded,
    Step,
    follow,
    in_place,
    roundings,
    same_values,
)
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, product, times

_REDUCTIONS = {aten.sum, aten.mean, aten.var, aten.var_mean}


@dataclass(frozen=True)
class Reduction:
    """Element `i` of its node is `weight` times the sum, or variance, of row `i` of `source`.

    The values of a row lie `step` apart, as a pixel's channels do.
    """

    source: Node
    width: int
    weight: float
    is_variance: bool
    step: Size = 1

    def element(self, row: Index, within: Index) -> Element:
        outer, inner = row.divide(self.step)
        return Element(self.source, (outer * self.width + within) * self.step + inner)


@dataclass(frozen=True)
class Statistic:
    """Element `i` of `node`, or its reciprocal, is `gain` times what normalises row `i`."""

    node: Node
    is_reciprocal: bool
    kind: NormKind
    rows: Reduction  # with the tensor that is normalised as its source
    eps: float | Element
    gain: float
    rounded: Rounded


def reduction_of(node: Node) -> Reduction | None:
    """`node` as a reduction over neighbouring dimensions. A symbolic width gives None."""
    call: Any = node.args[0] if op(node) is operator.getitem else node
    is_variance = op(node) is aten.var or (op(call) is aten.var_mean and bool(node.args[1] == 0))
    if op(call) not in _REDUCTIONS:
        return None
    source, dims = argument(call, "self"), argument(call, "dim")
    if not dims or not nodes.is_real(source):
        return None
    width, step = _span(source, dims) or (None, 0)
    if not isinstance(width, int) or 0 in (width, step):
        return None
    count: Any = 1 if op(call) is aten.sum else width
    if is_variance:
        correction = argument(call, "correction")
        if argument(call, "unbiased") is not None or not isinstance(correction, int | float | None):
            return None
        count -= 1 if correction is None else correction
    return Reduction(source, width, 1 / count, is_variance, step) if count > 0 else None


def trailing_width(source: Node, dims: Sequence[int]) -> Size | None:
    """The values that a reduction over `dims` takes together, if those are the last ones."""
    width, step = _span(source, dims) or (None, 0)
    return width if step == 1 else None


def _span(source: Node, dims: Sequence[int]) -> tuple[Size, Size] | None:
    """How many values neighbouring `dims` hold, and how many those behind them do."""
    if not (rank := nodes.value(source).dim()):
        return None
    first, shape = min(dim % rank for dim in dims), nodes.shape(source)
    stop = first + len(dims)
    if sorted(dim % rank for dim in dims) != list(range(first, stop)):
        return None
    return product(shape[first:stop]), product(shape[stop:])


def mean_in(term: Term, x: Element, row: Index, within: Index) -> Step | None:
    """The step into the mean, if `term` is that of the row that holds `x`, at `within` of `row`."""
    if len(term.atoms) != 1 or term.atoms[0].inverse:
        return None
    mean = term.step_to(term.atoms[0])
    found, place = reduction_of(mean.node), mean.element.index
    if found is None or found.is_variance or within.last + 1 != found.width:
        return None
    source = found.element(place, within)
    is_same = follow(source).exact[-1] == follow(x).exact[-1]
    is_whole = math.isclose(term.factor * found.weight * found.width, 1)
    return mean.into(source) if is_same and place.axes == row.axes and is_whole else None


def statistic_at(node: Node) -> Statistic | None:
    is_length = op(node) is aten.clamp_min
    if is_length or _exponent(node) in (0.5, -0.5):
        with trying("statistic of a norm", node):
            return (_length if is_length else _root_mean_square)(Step(Element.whole(node)))
    return None


def _exponent(node: Node) -> Any:
    if op(node) is aten.pow and node.target is aten.pow.Tensor_Scalar:
        return node.args[1]
    return {aten.sqrt: 0.5, aten.rsqrt: -0.5}.get(op(node))


def _root_mean_square(root: Step) -> Statistic:
    total, others = _radicand(root)
    x, rows = _squares(total)
    # sqrt(k · mean + eps) is sqrt(k) · sqrt(mean + eps / k).
    k = 1.0 if math.isclose(rows.weight * rows.width, 1) else rows.weight * rows.width
    if k <= 0 or len(others) > 1:
        raise Unproved("under its root there is more than a positive mean and eps")
    eps = _eps(others[0], k) if others else 0.0
    kind: NormKind = "layer" if rows.is_variance else "rms"
    is_reciprocal, rounded = _exponent(root.node) > 0, roundings(x, *others)
    return Statistic(root.node, is_reciprocal, kind, rows, eps, k**-0.5, rounded)


def _length(clamp: Step) -> Statistic:
    root, floor = _unmoved(_operand(clamp)), clamp.node.args[1]
    k: Any = 1
    if op(root.node) is aten.mul:  # max(k · length, floor) is k · max(length, floor / k)
        root, k = _unmoved(_operand(root)), root.node.args[1]
    if type(k) not in (int, float) or not 0 < k < math.inf:
        raise Unproved("its factor is no positive number")
    if _exponent(root.node) != 0.5 or not isinstance(floor, int | float):
        raise Unproved("it is no square root with a number for its floor")
    total, others = _radicand(root)
    x, rows = _squares(total)
    if others or rows.is_variance or rows.weight != 1 or not 0 <= floor < math.inf:
        raise Unproved("it is no plain length with a finite floor")
    return Statistic(clamp.node, True, "l2", rows, floor / k, 1 / k, x.rounded)


def _radicand(root: Step) -> tuple[Term, list[Term]]:
    """The term under the root that is a reduction, and the other terms."""
    inner = _operand(root).node
    if nodes.numel(inner) == 0:
        raise Unproved("it is empty")
    everywhere = Index.of(Axis("row", nodes.numel(inner)))
    expansion = Expansion(opens=lambda node: op(node) is not aten.sum and nodes.shape(node) != ())
    terms = expansion.terms(root.into(Element(inner, everywhere)))
    for term in terms:
        if len(term.atoms) == 1 and not (atom := term.atoms[0]).inverse:
            aligned = atom.element.index == everywhere and reduction_of(atom.node)
            if aligned:
                return term, [other for other in terms if other is not term]
    raise Unproved("under its root there is no reduction over neighbouring dimensions")


def _eps(term: Term, k: float) -> float | Element:
    if not term.atoms:
        return term.factor / k
    atom, *others = term.atoms
    if others or atom.inverse or term.factor != 1 or k != 1 or nodes.shape(atom.node) != ():
        raise Unproved("eps is no plain scalar")
    if not nodes.is_float(atom.node) or nodes.dtype(atom.node).itemsize < 2:
        raise Unproved("eps is no float of 16 bits or more")
    exact = [s for s in atom.trail.steps if s.rounded <= {torch.float32}]
    if exact[-1].sign != atom.trail.end.sign:
        raise Unproved("eps is negated behind a rounding")
    return exact[-1].element


def _squares(total: Term) -> tuple[Step, Reduction]:
    """The tensor whose squares `total` sums, and its rows: a variance, if they are centred."""
    reduction = total.step_to(total.atoms[0])
    found = reduction_of(reduction.node)
    assert found is not None
    weight, summed = total.factor * found.weight, reduction.into(Element.whole(found.source))
    if found.is_variance:
        return summed, replace(found, weight=weight)
    square = _unmoved(summed)
    base = _operand(square)
    if op(square.node) is aten.mul:
        is_square = same_values(base.node) is same_values(_operand(square, 1).node)
        is_square &= nodes.shape(base.node) == nodes.shape(square.node)
    else:
        is_square = _exponent(square.node) == 2
    if not is_square:
        raise Unproved("what it sums are no squares")
    centre = _centred(base, found)
    x = centre or base
    return x, replace(found, source=x.node, weight=weight, is_variance=centre is not None)


def _centred(base: Step, rows: Reduction) -> Step | None:
    """The step to `x`, if `base` is `x − mean(x)`."""
    difference = same_values(base.node)
    if op(difference) is not aten.sub or argument(difference, "alpha") != 1:
        return None
    x, mean = argument(difference, "self"), argument(difference, "other")
    if not (nodes.is_real(x) and nodes.is_real(mean)) or nodes.shape(x) != nodes.shape(difference):
        return None
    with trying("centred row", difference):
        *outer, last = frame(nodes.shape(difference), times(rows.width, rows.step))
        channel, inner = Axis(last.name, rows.width), Axis("inner", rows.step)
        here = replace(base, element=Element(difference, Index.over((*outer, channel, inner))))
        expansion = Expansion(opens=lambda node: op(node) is not aten.sum)
        term, *others = expansion.terms(here.into(here.element.operand(mean)))
        found = mean_in(
            term, here.element.operand(x), Index.over((*outer, inner)), Index.of(channel)
        )
        return replace(found, element=Element.whole(x)) if found and not others else None
    return None


def _operand(step: Step, position: int = 0) -> Step:
    source: Any = step.node.args[position] if step.node.args else None
    if not nodes.is_real(source):
        raise Unproved("it is not computed from a real tensor")
    return step.into(Element.whole(source))


def _unmoved(start: Step) -> Step:
    """Before casts, and before moves that leave each element at its row-major position."""
    return in_place(start)[-1]
