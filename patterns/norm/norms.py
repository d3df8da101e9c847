"""Norms: `(x − mean?) · statistic · weight? + bias?`, in any order and grouping."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from fx_fusion._forms.common import Choice, Coefficient, Norm
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index, frame
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC, Atom, Expansion, Term
from fx_fusion.patterns.algebra.trails import Rounded, Step, follow, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.norm.statistics import Statistic, mean_in, reduction_of, statistic_at

Norms = dict[Node, Statistic]  # by the node that holds the finished norm

_INSIDE_A_NORM = {*ARITHMETIC, *nodes.MOVES, aten.sum}
_FROM_ONE = nodes.MOVES - nodes.JOINS
_SPREADS = {*nodes.SAME_VALUES, aten.expand, aten.neg}


@dataclass(frozen=True)
class NormMatch:
    x: Element
    norm: Norm[Element]
    reduced: frozenset[Axis]
    rounded: Rounded


def find_norms(graph: Graph) -> Norms:
    """Those over the last dimensions."""
    found = (statistic_at(node) for node in graph.nodes if nodes.is_real(node))
    statistics = (each for each in found if each and each.rows.step == 1)
    return {root: each for each in statistics for root in _roots(each.node, each)}


def norm_at(result: Step, statistic: Statistic, operands: Operands) -> NormMatch:
    """Proves that `result` is a norm by `statistic`, over whole rows.

    With `r` for the statistic, `(x − mean(x)) · r · (1 + w) + b` expands to five terms:

        x·r   x·r·w         with `x` and `r`: what is left of them is the weight, `1 + w`
        −mean·r  −mean·r·w  with `r` alone: a layer norm has one for each of the weight's
        b                   without `r`: the bias

    The axes that the result has and `r` lacks are those that it is normalised over.
    """
    inputs = {statistic.node, *nodes.origins(statistic.rows.source, _FROM_ONE)}
    expansion = Expansion(
        opens=lambda node: not reduction_of(node) and nodes.feeds(inputs, node, _INSIDE_A_NORM),
        stops={statistic.node},
    )
    terms = expansion.terms(result)
    scalers = {atom for term in terms for atom in term.atoms if atom.node is statistic.node}
    if len({(atom.element, atom.inverse) for atom in scalers}) != 1:
        raise Unproved("it does not read one element of the statistic")
    scaler = next(iter(scalers))
    row = scaler.element.index
    reduced = sorted(result.element.index.axes - row.axes, key=lambda axis: axis.name)
    within = Index.over(reduced)
    if scaler.inverse != statistic.is_reciprocal or within.last + 1 != statistic.rows.width:
        raise Unproved("the statistic does not divide whole rows")
    source = statistic.rows.element(row, within)
    x = follow(source).exact[-1]

    weights, means, biases = [], [], []
    for term in terms:
        own = next((atom for atom in term.atoms if atom in scalers), None)
        if own is None:
            biases.append(term)
        elif weight := _without_x(term.without(own), x):
            weights.append(weight)
        else:
            means.append(term.without(own))
    if len(means) != (len(weights) if statistic.kind == "layer" else 0) or not weights:
        raise Unproved("its terms are not those of this kind of norm")
    centres = [_take_mean(weight, means, source, row, within) for weight in weights if means]

    gain = next((term.factor for term in weights if term.atoms), weights[0].factor)
    if gain == 0:
        raise Unproved("its weight is zero")
    scale = operands.sum_of([replace(term, factor=term.factor / gain) for term in weights])
    shift = operands.sum_of(biases)
    if scale == Coefficient((), 1.0):
        scale = None
    if any(each and not each.terms for each in (scale, shift)):
        raise Unproved("its weight or bias is a mere number")
    gain *= statistic.gain
    gain = 1.0 if math.isclose(gain, 1) else float(gain)
    norm = Norm(statistic.kind, statistic.eps, scale, shift, gain=gain)
    rounded = roundings(statistic, *weights, *centres, *biases)
    return NormMatch(source, norm, frozenset(reduced), rounded)


def _without_x(term: Term, x: Element) -> Term | None:
    for atom in term.atoms:
        if not atom.inverse and (step := atom.trail.find(x)):
            return term.without(atom, step)
    return None


def _take_mean(weight: Term, means: list[Term], x: Element, row: Index, within: Index) -> Step:
    """Removes the term that is `−mean(x) · weight`, and gives the step into that mean."""
    for term in means:
        for atom in term.atoms if weight.factor else ():
            alone = replace(term, factor=-term.factor / weight.factor, atoms=(atom,))
            is_beside = _same(term.without(atom).atoms, weight.atoms)
            if is_beside and (mean := mean_in(alone, x, row, within)):
                means.remove(term)
                return mean
    raise Unproved("the mean does not have the weight that x has")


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
    if not nodes.is_real(node) or nodes.numel(node) != nodes.numel(statistic.rows.source):
        return False
    axes = frame(nodes.shape(node))
    sources = filter(nodes.is_float, nodes.origins(statistic.rows.source, _FROM_ONE))
    dtypes = map(nodes.dtype, sources)
    operands = Operands(min(dtypes, key=lambda dtype: dtype.itemsize), axes[-1])
    with trying("norm", node):
        norm = norm_at(Step(Element(node, Index.over(axes))), statistic, operands).norm
        return all(_is_learned(each, len(axes)) for each in (norm.weight, norm.bias) if each)
    return False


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
