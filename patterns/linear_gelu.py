"""A linear layer followed by tanh GELU.

Before                                                  After
    h = addmm(bias, x, weight)                              out = linear_gelu(bias, x, weight)
    out = h / 2 * (1 + tanh(√(2/π) * (h + 0.044715 * h³)))

The exact GELU has an erf in place of the tanh, and is never matched.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Generic

from torch.fx import Node

from fx_fusion._forms import Form, T
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Axis, Index, Unproved
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.pieces import resting_places
from fx_fusion.patterns.polynomial import ARITHMETIC, Expansion
from fx_fusion.patterns.sites import Output, Part, Site, lost_rounding
from fx_fusion.patterns.views import Recipe, View, is_row_major

_SLOPE = math.sqrt(2 / math.pi)
_INSIDE = {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}  # by the powers of h and of the tanh
_OUTSIDE = {(1, 0): 0.5, (1, 1): 0.5}


@dataclass(frozen=True)
class LinearGelu(Form, Generic[T]):
    bias: T
    x: T
    weight: T


def linear_gelu_at(tanh: Node) -> Site | None:
    if op(tanh) is not aten.tanh or not nodes.is_real(tanh) or nodes.numel(tanh) == 0:
        return None
    root: Node | None = tanh
    for _ in range(4):
        users = nodes.consumers(root, lambda user: op(user) in nodes.COPIES) if root else []
        root = users[0] if len(users) == 1 and op(users[0]) in ARITHMETIC else None
        if root is not None:
            try:
                return _site(tanh, root)
            except Unproved:
                continue
    return None


def _site(tanh: Node, root: Node) -> Site:
    end = list(resting_places(root, joins=False))[-1][1]
    everywhere = Index.of(Axis("all", nodes.numel(root)))
    expansion, linears = Expansion(lambda _: True), set[Node]()
    for node, wanted in ((argument(tanh, "self"), _INSIDE), (end, _OUTSIDE)):
        found = _powers(Element(node, everywhere), tanh, expansion, linears)
        if found.keys() != wanted.keys():
            raise Unproved
        if not all(math.isclose(found[key], wanted[key], rel_tol=1e-6) for key in wanted):
            raise Unproved
    linear, *others = linears
    bias, x, weight = (argument(linear, name) for name in ("self", "mat1", "mat2"))
    plain = argument(linear, "alpha") == argument(linear, "beta") == 1
    if (
        others
        or not plain
        or nodes.numel(weight) == 0
        or nodes.shape(bias) != nodes.shape(linear)[1:]
    ):
        raise Unproved
    if nodes.dtype(end) != nodes.dtype(linear) or nodes.numel(end) != nodes.numel(linear):
        raise Unproved
    recipe = Recipe(nodes.shape(linear))
    recipe.reshape(nodes.shape(end))
    return Site(
        [Part("linear_gelu", root, nodes.shape(root))],
        LinearGelu(*(View(each, (), nodes.shape(each)) for each in (bias, x, weight))),
        [Output(end, 0, tuple(recipe.ops), is_row_major(end))],
        frozenset({linear}),
        lost_rounding({*expansion.rounded, nodes.dtype(tanh)}, nodes.dtype(linear)),
    )


def _powers(
    element: Element, tanh: Node, expansion: Expansion, linears: set[Node]
) -> dict[tuple[int, int], float]:
    """`element` as a polynomial in a linear layer and in `tanh`, both at its own position."""
    found: dict[tuple[int, int], float] = defaultdict(float)
    for term in expansion.terms(element):
        degree, factor = [0, 0], term.factor
        for atom in term.atoms:
            end, power = atom.trail.end, 1
            if atom.node.target is aten.pow.Tensor_Scalar and atom.node.args[1] in (2, 3):
                expansion.rounded |= {*end.rounded, nodes.dtype(atom.node)}
                base, power = argument(atom.node, "self"), int(argument(atom.node, "exponent"))
                end = follow(end.element.operand(base)).end
                factor *= end.sign**power
            node = end.element.node
            known = node is tanh or node.target is aten.addmm.default
            if atom.inverse or not known or end.element.index != element.index:
                raise Unproved
            expansion.rounded |= end.rounded
            degree[node is tanh] += power
            linears |= {node} - {tanh}
        found[degree[0], degree[1]] += factor
    return found
