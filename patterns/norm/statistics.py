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
from fx_fusion.patterns.graph.sizes import Size, product

_REDUCTIONS = {aten.sum, aten.mean, aten.var, aten.var_mean}


@dataclass(frozen=True)
class Reduction:
    """Element `i` of its node is `weight` times the sum, or variance, of row `i` of `source`."""

    source: Node
    width: int
    weight: float
    is_variance: bool


@dataclass(frozen=True)
class Statistic:
    """Element `i` of `node`, or its reciprocal, is `gain` times what normalises row `i`."""

    node: Node
    is_reciprocal: bool
    kind: NormKind
    source: Node
    width: int
    eps: float | Element
    gain: float
    rounded: Rounded


def reduction_of(node: Node) -> Reduction | None:
    """`node` as a reduction over the last dimensions. A symbolic width gives None."""
    call: Any = node.args[0] if op(node) is operator.getitem else node
    is_variance = op(node) is aten.var or (op(call) is aten.var_mean and bool(node.args[1] == 0))
    if op(call) not in _REDUCTIONS:
        return None
    source, dims = argument(call, "self"), argument(call, "dim")
    if not dims or not nodes.is_real(source):
        return None
    width = trailing_width(source, dims)
    if not isinstance(width, int) or width == 0:
        return None
    count: Any = 1 if op(call) is aten.sum else width
    if is_variance:
        correction = argument(call, "correction")
        if argument(call, "unbiased") is not None or not isinstance(correction, int | float | None):
            return None
        count -= 1 if correction is None else correction
    return Reduction(source, width, 1 / count, is_variance) if count > 0 else None


def trailing_width(source: Node, dims: Sequence[int]) -> Size | None:
    """The values that a reduction over `dims` takes together, if those are the last ones."""
    rank = nodes.value(source).dim()
    if not rank or sorted(dim % rank for dim in dims) != list(range(rank - len(dims), rank)):
        return None
    return product(nodes.shape(source)[-len(dims) :])


def mean_in(term: Term, x: Element, row: Index, within: Index) -> Step | None:
    """The step into the mean, if `term` is that of the row that holds `x`, at `within` of `row`."""
    if len(term.atoms) != 1 or term.atoms[0].inverse:
        return None
    mean = term.step_to(term.atoms[0])
    found, place = reduction_of(mean.node), mean.element.index
    if found is None or found.is_variance or within.last + 1 != found.width:
        return None
    source = Element(found.source, place * found.width + within)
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
    rows, width, weight, centred = _squares(total)
    # sqrt(k · mean + eps) is sqrt(k) · sqrt(mean + eps / k).
    k = 1.0 if math.isclose(weight * width, 1) else weight * width
    if k <= 0 or len(others) > 1:
        raise Unproved("under its root there is more than a positive mean and eps")
    eps = _eps(others[0], k) if others else 0.0
    kind: NormKind = "layer" if centred else "rms"
    is_reciprocal, rounded = _exponent(root.node) > 0, roundings(rows, *others)
    return Statistic(root.node, is_reciprocal, kind, rows.node, width, eps, k**-0.5, rounded)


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
    rows, width, weight, centred = _squares(total)
    if others or centred or weight != 1 or not 0 <= floor < math.inf:
        raise Unproved("it is no plain length with a finite floor")
    return Statistic(clamp.node, True, "l2", rows.node, width, floor / k, 1 / k, rows.rounded)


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
    raise Unproved("under its root there is no reduction over the last dimensions")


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


def _squares(total: Term) -> tuple[Step, int, float, bool]:
    """The tensor whose squares `total` sums, their number and weight, and if they are centred."""
    reduction = total.step_to(total.atoms[0])
    found = reduction_of(reduction.node)
    assert found is not None
    weight, summed = total.factor * found.weight, reduction.into(Element.whole(found.source))
    if found.is_variance:
        return summed, found.width, weight, True
    square = _unmoved(summed)
    base = _operand(square)
    if op(square.node) is aten.mul:
        is_square = same_values(base.node) is same_values(_operand(square, 1).node)
        is_square &= nodes.shape(base.node) == nodes.shape(square.node)
    else:
        is_square = _exponent(square.node) == 2
    if not is_square:
        raise Unproved("what it sums are no squares")
    centre = _centred(base, found.width)
    return centre or base, found.width, weight, centre is not None


def _centred(base: Step, width: int) -> Step | None:
    """The step to `x`, if `base` is `x − mean(x)`."""
    difference = same_values(base.node)
    if op(difference) is not aten.sub or argument(difference, "alpha") != 1:
        return None
    x, mean = argument(difference, "self"), argument(difference, "other")
    if not (nodes.is_real(x) and nodes.is_real(mean)) or nodes.shape(x) != nodes.shape(difference):
        return None
    with trying("centred row", difference):
        *rows, channel = axes = frame(nodes.shape(difference), width)
        here = replace(base, element=Element(difference, Index.over(axes)))
        expansion = Expansion(opens=lambda node: op(node) is not aten.sum)
        term, *others = expansion.terms(here.into(here.element.operand(mean)))
        found = mean_in(term, here.element.operand(x), Index.over(rows), Index.of(channel))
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
