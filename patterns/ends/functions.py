"""Activation functions, with or without a gate, however their arithmetic is grouped."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fx_fusion._ends.functions import FUNCTIONS, FunctionName
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC, Expansion, Term
from fx_fusion.patterns.algebra.trails import Rounded, Step, follow, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op

_BETWEEN = ARITHMETIC | nodes.MOVES
_BY_CORE = {getattr(aten, each.core): name for name, each in FUNCTIONS.items() if each.core}
_BY_CORE[aten.exp] = _BY_CORE[aten.sigmoid]  # as a division by `1 + exp(−u)`


@dataclass(frozen=True)
class FunctionMatch:
    """`function(x) · other`. `call` is the tanh, erf, sigmoid or exp within."""

    function: FunctionName
    x: Element
    other: Element | None
    rounded: Rounded
    call: Node


def function_at(result: Step) -> FunctionMatch | None:
    def inputs(node: Node) -> list[Node]:
        return node.all_input_nodes if op(node) in _BETWEEN else []

    near = nodes.nearby(follow(result).end.node, inputs, steps=8)
    for call in sorted((node for node in near if op(node) in _BY_CORE), reverse=True):
        with trying("activation", call):
            return _around(call, result)
    return None


def _around(call: Node, result: Step) -> FunctionMatch:
    """Proves what is outside of `call`, and then tries each factor there for its `x`."""
    name, divides = _BY_CORE[op(call)], op(call) is aten.exp
    spelling = FUNCTIONS[name]
    core = _one_plus(call) if divides else call
    expansion = Expansion(lambda n: nodes.scales(n) or nodes.feeds({core}, n, _BETWEEN), {core})
    *plain, whole = sorted(expansion.terms(result), key=lambda term: len(term.atoms))
    own = [atom for atom in whole.atoms if atom.node is core]
    if len(own) != 1 or own[0].inverse != divides or len(whole.atoms) not in (2, 3):
        raise Unproved("it is no product of the function, its argument and at most a gate")
    factors = whole.without(own[0])
    wanted = [spelling.offset] * bool(spelling.offset) + [spelling.weight]
    alike = all(_elements(term) == _elements(factors) for term in plain)
    if not alike or not _are_close([term.factor for term in (*plain, whole)], wanted):
        raise Unproved("its terms are not those of the function")
    if any(atom.inverse or atom.trail.end.sign != 1 for t in (factors, *plain) for atom in t.atoms):
        raise Unproved("it negates a factor, or divides by one")

    step = whole.step_to(own[0])
    if divides:
        step = step.into(step.element.operand(call))
    inside = step.into(step.element.operand(argument(call, "self")))
    polynomial = {power: -k if divides else k for power, k in spelling.polynomial.items()}
    for x in factors.atoms:
        if steps := _polynomial(inside, x.element, polynomial):
            others = [atom.trail.steps[0].element for atom in factors.without(x).atoms]
            read = [term.step_to(atom) for term in (whole, *plain) for atom in term.atoms]
            first, rounded = x.trail.steps[0].element, roundings(*steps, *read)
            return FunctionMatch(name, first, next(iter(others), None), rounded, call)
    raise Unproved("its argument is no such polynomial of one of its factors")


def _one_plus(exp: Node) -> Node:
    total = nodes.sole_reader(exp)
    if not total or op(total) is not aten.add or set(total.args) != {exp, 1} or total.kwargs:
        raise Unproved("it is not added to 1")
    return total


def _polynomial(start: Step, x: Element, wanted: dict[int, float]) -> list[Step]:
    """The steps to `x`, if `start` is this polynomial of it."""
    found: dict[int, float] = defaultdict(float)
    steps = []
    for term in Expansion(lambda node: node > x.node).terms(start):
        degree, factor = 0, term.factor
        for atom in term.atoms:
            step, power = term.step_to(atom), 1
            is_power = atom.node.target is aten.pow.Tensor_Scalar and atom.element != x
            if is_power and atom.node.args[1] in (2, 3):
                base, power = argument(atom.node, "self"), int(argument(atom.node, "exponent"))
                step = follow(step.into(step.element.operand(base))).end
                factor *= step.sign**power
            if atom.inverse or step.element != x:
                return []
            degree += power
            steps.append(step)
        found[degree] += factor
    is_same = found.keys() == wanted.keys() and _are_close(map(found.get, wanted), wanted.values())
    return steps if is_same else []


def _elements(term: Term) -> Counter[Element]:
    return Counter(atom.element for atom in term.atoms)


def _are_close(found: Iterable[Any], wanted: Iterable[float]) -> bool:
    pairs = itertools.zip_longest(found, wanted, fillvalue=math.nan)
    return all(math.isclose(first, second, rel_tol=1e-6) for first, second in pairs)
