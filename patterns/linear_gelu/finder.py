"""A linear layer followed by tanh GELU.

Before                                                  After
    h = addmm(bias, x, weight)                              out = linear_gelu(bias, x, weight)
    out = h / 2 * (1 + tanh(√(2/π) * (h + 0.044715 * h³)))

The exact GELU has an erf in place of the tanh, and is never matched.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.pieces import resting_places
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC
from fx_fusion.patterns.algebra.trails import Step, follow
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.functions import function_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.linear import Linear, linear_at
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject, lost_rounding

_NOT_A_LINEAR_LAYER = "what it reads does not come straight from cuBLAS, as with quantised weights"


def find_linear_gelu(scan: Scan) -> Iterator[Site[Linear[View]] | Declined]:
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


def _site(tanh: Node, root: Node) -> Site[Linear[View]] | Declined:
    end = list(resting_places(root, joins=False))[-1][1]
    everywhere = Index.of(Axis("all", nodes.numel(root)))
    match = function_at(Step(Element(end, everywhere)))
    if match is None or match.call is not tanh or match.other:
        raise Unproved("it is no GELU without a gate")
    hidden = follow(match.x).end.element
    linear = hidden.node
    subject = Subject("linear_gelu", root, nodes.shape(root), op(linear) is not aten.addmm)
    if hidden.index != everywhere or nodes.is_view(linear):
        raise Unproved("it reads its input in another order, or only a part of it")
    if (form := linear_at(linear)) is None:
        return Declined((replace(subject, is_optional=True),), _NOT_A_LINEAR_LAYER)
    if nodes.dtype(end) != nodes.dtype(linear) or nodes.numel(end) != nodes.numel(linear):
        raise Unproved("its result has another dtype or size than the layer's")
    if 0 in form.products[-1].weight.shape:
        raise Unproved("the layer has no input channels")
    output = Output.reshaped(end, 0, nodes.shape(linear))
    site = Site(form, (output,), (subject,), frozenset({linear}))
    return site.unless(lost_rounding(match.rounded, nodes.dtype(linear)))
