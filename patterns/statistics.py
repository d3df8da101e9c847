"""The denominators of norms: `sqrt(mean(x²) + eps)`, its centred form, and the L2 length."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms import NormKind
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Axis, Index, Unproved, frame
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.polynomial import Expansion, Term
from fx_fusion.patterns.sizes import product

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
    rounded: frozenset[torch.dtype]


def reduction_of(node: Node) -> Reduction | None:
    """`node` as a reduction over the last dimensions. A symbolic width gives None."""
    call: Any = node.args[0] if op(node) is operator.getitem else node
    is_variance = op(node) is aten.var or (op(call) is aten.var_mean and bool(node.args[1] == 0))
    if op(call) not in _REDUCTIONS:
        return None
    source, dims = argument(call, "self"), argument(call, "dim")
    if not dims or not nodes.is_real(source):
        return None
    rank = nodes.value(source).dim()
    if not rank or sorted(dim % rank for dim in dims) != list(range(rank - len(dims), rank)):
        return None
    width = product(nodes.shape(source)[-len(dims) :])
    if not isinstance(width, int) or width == 0:
        return None
    count: Any = 1 if op(call) is aten.sum else width
    if is_variance:
        correction = argument(call, "correction")
        if argument(call, "unbiased") is not None or not isinstance(correction, int | float | None):
            return None
        count -= 1 if correction is None else correction
    return Reduction(source, width, 1 / count, is_variance) if count > 0 else None


def is_mean(term: Term, x: Element, row: Index, within: Index) -> bool:
    """Whether `term` is the mean of the row that holds `x`, at `within` of row number `row`."""
    if len(term.atoms) != 1 or term.atoms[0].inverse:
        return False
    mean = term.atoms[0].element
    found = reduction_of(mean.node)
    if found is None or found.is_variance or within.last + 1 != found.width:
        return False
    source = Element(found.source, mean.index * found.width + within)
    same_values = follow(source).exact[-1] == follow(x).exact[-1]
    one_a_row = mean.index.axes == row.axes
    return same_values and one_a_row and math.isclose(term.factor * found.weight * found.width, 1)


def statistic_at(node: Node) -> Statistic | None:
    try:
        if op(node) is aten.clamp_min:
            return _length(node)
        if (exponent := _exponent(node)) in (0.5, -0.5):
            return _root_mean_square(node, is_reciprocal=exponent > 0)
    except Unproved:
        pass
    return None


def _exponent(node: Node) -> Any:
    if op(node) is aten.pow and node.target is aten.pow.Tensor_Scalar:
        return node.args[1]
    return {aten.sqrt: 0.5, aten.rsqrt: -0.5}.get(op(node))


def _root_mean_square(node: Node, is_reciprocal: bool) -> Statistic:
    rounded = {nodes.dtype(node)}
    total, others = _radicand(node, rounded)
    source, width, weight, centred = _squares(total, rounded)
    # sqrt(k · mean + eps) is sqrt(k) · sqrt(mean + eps / k).
    k = 1.0 if math.isclose(weight * width, 1) else weight * width
    if k <= 0 or len(others) > 1:
        raise Unproved
    eps = _eps(others[0], k) if others else 0.0
    kind: NormKind = "layer" if centred else "rms"
    return Statistic(node, is_reciprocal, kind, source, width, eps, k**-0.5, frozenset(rounded))


def _length(node: Node) -> Statistic:
    rounded = {nodes.dtype(node)}
    root, floor = _unmoved(node.args[0], rounded), node.args[1]
    k: Any = 1
    if op(root) is aten.mul:  # max(k · length, floor) is k · max(length, floor / k)
        rounded.add(nodes.dtype(root))
        root, k = _unmoved(root.args[0], rounded), root.args[1]
    if type(k) not in (int, float) or not 0 < k < math.inf:
        raise Unproved
    if _exponent(root) != 0.5 or not isinstance(floor, int | float):
        raise Unproved
    total, others = _radicand(root, rounded)
    source, width, weight, centred = _squares(total, rounded)
    if others or centred or weight != 1 or not 0 <= floor < math.inf:
        raise Unproved
    rounded.add(nodes.dtype(root))
    return Statistic(node, True, "l2", source, width, floor / k, 1 / k, frozenset(rounded))


def _radicand(root: Node, rounded: set[torch.dtype]) -> tuple[Term, list[Term]]:
    """The term under the root that is a reduction, and the other terms."""
    inner: Any = root.args[0]
    if not nodes.is_float(inner) or nodes.numel(root) == 0:
        raise Unproved
    everywhere = Index.of(Axis("row", nodes.numel(root)))
    expansion = Expansion(opens=lambda node: op(node) is not aten.sum and nodes.shape(node) != ())
    terms = expansion.terms(Element(inner, everywhere))
    for term in terms:
        if len(term.atoms) == 1 and not (atom := term.atoms[0]).inverse:
            aligned = atom.element.index == everywhere and reduction_of(atom.node)
            if aligned:
                rounded |= {*expansion.rounded, *atom.trail.end.rounded, nodes.dtype(atom.node)}
                return term, [other for other in terms if other is not term]
    raise Unproved


def _eps(term: Term, k: float) -> float | Element:
    if not term.atoms:
        return term.factor / k
    atom, *others = term.atoms
    if others or atom.inverse or term.factor != 1 or k != 1 or nodes.shape(atom.node) != ():
        raise Unproved
    if not nodes.is_float(atom.node) or nodes.dtype(atom.node).itemsize < 2:
        raise Unproved
    exact = [s for s in atom.trail.steps if s.rounded <= {torch.float32}]
    if exact[-1].sign != atom.trail.end.sign:
        raise Unproved
    return exact[-1].element


def _squares(total: Term, rounded: set[torch.dtype]) -> tuple[Node, int, float, bool]:
    """The tensor whose squares `total` sums, their number and weight, and if they are centred."""
    found = reduction_of(total.atoms[0].node)
    assert found is not None
    weight = total.factor * found.weight
    if found.is_variance:
        return found.source, found.width, weight, True
    square = _unmoved(found.source, rounded)
    rounded.add(nodes.dtype(square))
    base: Any = square.args[0] if square.args else None
    if op(square) is aten.mul and all(map(nodes.is_real, square.args)):
        is_square = _unmoved(base) is _unmoved(square.args[1])
        is_square &= nodes.shape(base) == nodes.shape(square)
    else:
        is_square = _exponent(square) == 2
    if not is_square or not nodes.is_real(base):
        raise Unproved
    centre = _centred(base, found.width, rounded)
    return centre or base, found.width, weight, centre is not None


def _centred(base: Node, width: int, rounded: set[torch.dtype]) -> Node | None:
    """`x`, if `base` is `x − mean(x)`."""
    difference = _unmoved(base)
    if op(difference) is not aten.sub or argument(difference, "alpha") != 1:
        return None
    x, mean = argument(difference, "self"), argument(difference, "other")
    if not (nodes.is_real(x) and nodes.is_real(mean)):
        return None
    if nodes.shape(x) != nodes.shape(difference):
        return None
    expansion = Expansion(opens=lambda node: op(node) is not aten.sum)
    try:
        *rows, channel = axes = frame(nodes.shape(difference), width)
        here = Element(difference, Index.over(axes))
        terms = expansion.terms(here.operand(mean))
    except Unproved:
        return None
    row, within = Index.over(rows), Index.of(channel)
    if len(terms) != 1 or not is_mean(terms[0], here.operand(x), row, within):
        return None
    atom = terms[0].atoms[0]
    rounded |= {*expansion.rounded, *atom.trail.end.rounded}
    rounded |= {nodes.dtype(difference), nodes.dtype(atom.node)}
    return x


def _unmoved(node: Any, rounded: set[torch.dtype] | None = None) -> Node:
    """`node` before casts, and before moves that leave each element at its row-major position.

    Without `rounded` to note them in, only exact casts.
    """
    if not nodes.is_real(node):
        return node
    everywhere, found = Index.over(frame(nodes.shape(node))), node
    for step in follow(Element(node, everywhere)).steps:
        source = step.element.node
        if not nodes.is_real(source) or (step.rounded and rounded is None):
            break
        is_whole = step.element.index == everywhere and nodes.numel(source) == nodes.numel(node)
        if is_whole and step.sign == 1:
            found = source
            if rounded is not None:
                rounded |= step.rounded
    return found
