"""A linear layer followed by tanh GELU.

Before                                                  After
    h = addmm(bias, x, weight)                              out = linear_gelu(bias, x, weight)
    out = h / 2 * (1 + tanh(√(2/π) * (h + 0.044715 * h³)))

The exact GELU has an erf in place of the tanh, and is never matched.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from torch.fx import Node

from fx_fusion._forms import Form, Input, T
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.pieces import resting_places
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC, Expansion
from fx_fusion.patterns.algebra.trails import Step, follow, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject, lost_rounding

_SLOPE = math.sqrt(2 / math.pi)
_INSIDE = {(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}  # by the powers of h and of the tanh
_OUTSIDE = {(1, 0): 0.5, (1, 1): 0.5}


@dataclass(frozen=True)
class LinearGelu(Form, Generic[T]):
    bias: T
    x: Input[T]
    weight: T


def find_linear_gelu(scan: Scan) -> Iterator[Site[LinearGelu[View]] | Declined]:
    for tanh in scan.graph.find_nodes(op="call_function", target=aten.tanh.default):
        root = tanh
        for _ in range(4 if nodes.is_real(tanh) and nodes.numel(tanh) != 0 else 0):
            users = nodes.consumers(root, lambda user: op(user) in nodes.COPIES)
            if len(users) != 1 or op(root := users[0]) not in ARITHMETIC:
                break
            with trying("GELU of a linear layer", root):
                yield _site(tanh, root)
                break


def _site(tanh: Node, root: Node) -> Site[LinearGelu[View]] | Declined:
    end = list(resting_places(root, joins=False))[-1][1]
    everywhere = Index.of(Axis("all", nodes.numel(root)))
    inside = Step(Element(tanh, everywhere)).into(Element(argument(tanh, "self"), everywhere))
    steps = [
        *_powers(inside, tanh, _INSIDE),
        *_powers(Step(Element(end, everywhere)), tanh, _OUTSIDE),
    ]
    linear, *others = {step.node for step in steps} - {tanh}
    bias, x, weight = (argument(linear, name) for name in ("self", "mat1", "mat2"))
    plain = argument(linear, "alpha") == argument(linear, "beta") == 1
    if others or not plain or nodes.shape(bias) != nodes.shape(linear)[1:]:
        raise Unproved("it does not read one plain linear layer")
    if nodes.dtype(end) != nodes.dtype(linear) or nodes.numel(end) != nodes.numel(linear):
        raise Unproved("its result has another dtype or size than the layer's")
    if nodes.numel(weight) == 0:
        raise Unproved("the layer has no input channels")
    form = LinearGelu(*map(View.whole, (bias, x, weight)))
    output, subject = Output.reshaped(end, 0, nodes.shape(linear)), Subject.of("linear_gelu", root)
    site = Site(form, (output,), (subject,), frozenset({linear}))
    return site.unless(lost_rounding(roundings(*steps), nodes.dtype(linear)))


def _powers(start: Step, tanh: Node, wanted: dict[tuple[int, int], float]) -> list[Step]:
    """Proves `start` to be this polynomial in a linear layer and `tanh`, and gives their steps."""
    found: dict[tuple[int, int], float] = defaultdict(float)
    steps = []
    for term in Expansion(lambda _: True).terms(start):
        degree, factor = [0, 0], term.factor
        for atom in term.atoms:
            step, power = term.step_to(atom), 1
            if atom.node.target is aten.pow.Tensor_Scalar and atom.node.args[1] in (2, 3):
                base, power = argument(atom.node, "self"), int(argument(atom.node, "exponent"))
                step = follow(step.into(step.element.operand(base))).end
                factor *= step.sign**power
            known = step.node is tanh or step.node.target is aten.addmm.default
            if atom.inverse or not known or step.element.index != start.element.index:
                raise Unproved("a factor is neither a linear layer nor the tanh")
            degree[step.node is tanh] += power
            steps.append(step)
        found[degree[0], degree[1]] += factor
    is_close = all(math.isclose(found[key], wanted[key], rel_tol=1e-6) for key in wanted)
    if not is_close or found.keys() != wanted.keys():
        raise Unproved("its polynomial is not that of the GELU")
    return steps
