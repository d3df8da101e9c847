"""Norms: `(x − mean?) · statistic · weight? + bias?`, in any order and grouping."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fx_fusion._forms import Choice, Coefficient, Norm
from fx_fusion.patterns import nodes
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Axis, Index, Unproved, frame
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.operands import Operands
from fx_fusion.patterns.polynomial import ARITHMETIC, Atom, Expansion, Term
from fx_fusion.patterns.statistics import Statistic, is_mean, reduction_of, statistic_at

Norms = dict[Node, Statistic]  # by the node that holds the finished norm

_INSIDE_A_NORM = {*ARITHMETIC, *nodes.MOVES, aten.sum}
_FROM_ONE = nodes.MOVES - nodes.JOINS
_SPREADS = {*nodes.SAME_VALUES, aten.expand, aten.neg}


@dataclass(frozen=True)
class NormMatch:
    x: Element
    norm: Norm[Element]
    reduced: frozenset[Axis]
    rounded: frozenset[torch.dtype]


def find_norms(graph: Graph) -> Norms:
    statistics = (statistic_at(node) for node in graph.nodes if nodes.is_real(node))
    return {root: each for each in statistics if each for root in _roots(each.node, each)}


def norm_at(element: Element, statistic: Statistic, operands: Operands) -> NormMatch:
    """Proves that `element` is a norm by `statistic`, over whole rows."""
    inputs = {statistic.node, *nodes.origins(statistic.source, _FROM_ONE)}
    expansion = Expansion(
        opens=lambda node: not reduction_of(node) and nodes.feeds(inputs, node, _INSIDE_A_NORM),
        stops={statistic.node},
    )
    terms = expansion.terms(element)
    scalers = {atom for term in terms for atom in term.atoms if atom.node is statistic.node}
    if len({(atom.element, atom.inverse) for atom in scalers}) != 1:
        raise Unproved
    scaler = next(iter(scalers))
    row = scaler.element.index
    reduced = sorted(element.index.axes - row.axes, key=lambda axis: axis.name)
    within = Index.over(reduced)
    if scaler.inverse != statistic.is_reciprocal or within.last + 1 != statistic.width:
        raise Unproved
    source = Element(statistic.source, row * statistic.width + within)
    x = follow(source).exact[-1]

    rounded = {*statistic.rounded, *expansion.rounded}
    weights, means, biases = [], [], []
    for term in terms:
        own = next((atom for atom in term.atoms if atom in scalers), None)
        if own is None:
            biases.append(term)
            continue
        rounded |= own.trail.end.rounded
        term = term.without(own)
        if weight := _without_x(term, x, rounded):
            weights.append(weight)
        else:
            means.append(term)
    if len(means) != (len(weights) if statistic.kind == "layer" else 0) or not weights:
        raise Unproved
    for weight in weights if means else ():
        means.remove(_mean_beside(weight, means, source, row, within, rounded))

    gain = next((term.factor for term in weights if term.atoms), weights[0].factor)
    if gain == 0:
        raise Unproved
    scale = operands.sum_of([Term(term.factor / gain, term.atoms) for term in weights])
    shift = operands.sum_of(biases)
    if scale == Coefficient((), 1.0):
        scale = None
    if any(each and not each.terms for each in (scale, shift)):
        raise Unproved
    gain *= statistic.gain
    gain = 1.0 if math.isclose(gain, 1) else float(gain)
    norm = Norm(statistic.kind, statistic.eps, scale, shift, gain=gain)
    return NormMatch(source, norm, frozenset(reduced), frozenset(rounded))


def _without_x(term: Term, x: Element, rounded: set[torch.dtype]) -> Term | None:
    for atom in term.atoms:
        if not atom.inverse and (step := atom.trail.find(x)):
            rounded |= step.rounded
            return Term(term.factor * step.sign * atom.trail.end.sign, term.without(atom).atoms)
    return None


def _mean_beside(
    weight: Term,
    means: list[Term],
    x: Element,
    row: Index,
    within: Index,
    rounded: set[torch.dtype],
) -> Term:
    """The term that is `−mean(x) · weight`."""
    for term in means:
        for atom in term.atoms:
            alone = Term(-term.factor / weight.factor if weight.factor else 0, (atom,))
            if _same(term.without(atom).atoms, weight.atoms) and is_mean(alone, x, row, within):
                rounded |= {*atom.trail.end.rounded, nodes.dtype(atom.node)}
                return term
    raise Unproved


def _same(first: tuple[Atom, ...], second: tuple[Atom, ...]) -> bool:
    return len(first) == len(second) and set(first) == set(second)


def _next_arithmetic(node: Node) -> list[Node]:
    """What reads the node's values, leaving out the graph's outputs."""
    found = nodes.consumers(node, lambda user: op(user) in _SPREADS)
    return [each for each in found if each.op != "output"]


def _roots(node: Node, statistic: Statistic, depth: int = 4) -> Iterator[Node]:
    """The finished norms that `node`, which is not yet one, leads to."""
    for user in _next_arithmetic(node) if depth else ():
        if op(user) not in ARITHMETIC:
            continue
        if not _is_norm(user, statistic):
            yield from _roots(user, statistic, depth - 1)
            continue
        while later := _with_more_affine(user, statistic):
            user = later
        yield user


def _with_more_affine(node: Node, statistic: Statistic) -> Node | None:
    """The later node that takes in all of the readers of `node` and is still a norm."""
    users = _next_arithmetic(node)
    if not 1 <= len(users) <= 2 or not all(op(user) in ARITHMETIC for user in users):
        return None
    joins_the_other = len(users) == 1 or _next_arithmetic(users[0]) == users[1:]
    return users[-1] if joins_the_other and _is_norm(users[-1], statistic) else None


def _is_norm(node: Node, statistic: Statistic) -> bool:
    if not nodes.is_real(node) or nodes.numel(node) != nodes.numel(statistic.source):
        return False
    axes = frame(nodes.shape(node))
    sources = filter(nodes.is_float, nodes.origins(statistic.source, _FROM_ONE))
    dtypes = map(nodes.dtype, sources)
    operands = Operands(min(dtypes, key=lambda dtype: dtype.itemsize), axes[-1])
    try:
        norm = norm_at(Element(node, Index.over(axes)), statistic, operands).norm
    except Unproved:
        return False
    return all(_is_learned(each, len(axes)) for each in (norm.weight, norm.bias) if each)


def _is_learned(coefficient: Coefficient[Element], rank: int) -> bool:
    """Tells a norm's own weight from a modulation. Either reading gives the right values."""
    for term in coefficient.terms:
        if isinstance(term, Choice) or coefficient.tanh:
            return False
        dims = nodes.value(term.node).dim()
        is_input = term.node.op in ("placeholder", "get_attr")
        for_each_head = rank >= 4 and is_input and len(term.index.axes) <= 2
        if dims > 1 and not (for_each_head and (dims == 2 or not coefficient.constant)):
            return False
    return True
