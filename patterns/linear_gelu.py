"""A linear layer followed by tanh GELU.

Before                                                  After
    h = addmm(bias, x, weight)                              out = linear_gelu(bias, x, weight)
    out = h / 2 * (1 + tanh(√(2/π) * (h + 0.044715 * h³)))

The exact GELU has an erf in place of the tanh, and is never matched.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from torch.fx import Node

from fx_fusion._forms import Form, Input, T
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.functions import function_at
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.pieces import resting_places
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC
from fx_fusion.patterns.algebra.trails import Step, follow
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject, lost_rounding


@dataclass(frozen=True)
class LinearGelu(Form, Generic[T]):
    bias: T
    x: Input[T]
    weight: T


def find_linear_gelu(scan: Scan) -> Iterator[Site[LinearGelu[View]] | Declined]:
    for tanh in scan.graph.find_nodes(op="call_function", target=aten.tanh.default):
        if not nodes.is_real(tanh) or nodes.numel(tanh) == 0 or tanh in scan.claimed:
            continue
        root = tanh
        for _ in range(4):
            users = nodes.consumers(root, lambda user: op(user) in nodes.COPIES)
            if len(users) != 1 or op(root := users[0]) not in ARITHMETIC:
                break
            with trying("GELU of a linear layer", root):
                yield _site(tanh, root)
                break


def _site(tanh: Node, root: Node) -> Site[LinearGelu[View]] | Declined:
    end = list(resting_places(root, joins=False))[-1][1]
    everywhere = Index.of(Axis("all", nodes.numel(root)))
    match = function_at(Step(Element(end, everywhere)))
    if match is None or match.call is not tanh or match.other:
        raise Unproved("it is no GELU without a gate")
    hidden = follow(match.x).end.element
    if hidden.node.target is not aten.addmm.default or hidden.index != everywhere:
        raise Unproved("it does not read a linear layer with a bias")
    linear = hidden.node
    bias, x, weight = (argument(linear, name) for name in ("self", "mat1", "mat2"))
    plain = argument(linear, "alpha") == argument(linear, "beta") == 1
    if not plain or nodes.shape(bias) != nodes.shape(linear)[1:]:
        raise Unproved("it scales the linear layer, or its bias is no row")
    if nodes.dtype(end) != nodes.dtype(linear) or nodes.numel(end) != nodes.numel(linear):
        raise Unproved("its result has another dtype or size than the layer's")
    if nodes.numel(weight) == 0:
        raise Unproved("the layer has no input channels")
    form = LinearGelu(*map(View.whole, (bias, x, weight)))
    output, subject = Output.reshaped(end, 0, nodes.shape(linear)), Subject.of("linear_gelu", root)
    site = Site(form, (output,), (subject,), frozenset({linear}))
    return site.unless(lost_rounding(match.rounded, nodes.dtype(linear)))
