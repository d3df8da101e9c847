"""A tanh GELU as the epilogue of its matmul, and a GELU's backward with its bias's gradient."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Fusion, Phase, register
from fx_fusion._fusions.kernel import EndsFusion
from fx_fusion._fusions.linear_gelu import timing
from fx_fusion._fusions.linear_gelu.op import linear_gelu
from fx_fusion._fusions.matmuls import emit_sum
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear
from fx_fusion.patterns.linear_gelu.finder import find_linear_gelu
from fx_fusion.patterns.linear_gelu.gradients import find_gelu_gradients
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site, why_not_in

_Site = Site[Linear[View]]


@register(Phase.EPILOGUES, "linear_gelu")
class LinearGeluFusion(Fusion[Linear[View]]):
    def find(self, scan: Scan) -> Iterable[_Site | Declined]:
        return find_linear_gelu(scan)

    def why_not(self, site: _Site) -> str | None:
        if (dtype := nodes.dtype(site.replaced[0])) == torch.float32:
            return "cuBLASLt's GELU is too coarse for float32"
        return why_not_in(dtype)

    def why_slower(self, site: _Site, context: Context) -> str | None:
        after = nodes.consumers(site.replaced[0], nodes.is_view)
        if all(nodes.is_elementwise(user) and user not in context.absorbed for user in after):
            return "Inductor fuses the GELU into the elementwise op after it"
        last = site.form.products[-1]
        return timing.why_slower(last.x.node, last.weight.node)

    def excuses(self, reason: str) -> bool:
        return reason.startswith("on this card")  # the same program must run on every card

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        linear = sites[0].form
        first, *others = linear.products
        if others or first.alpha != 1 or (linear.addend and len(linear.addend.shape) > 1):
            (layer,) = sites[0].core
            return [emit_sum(layer.target, linear, build, gelu=True)]
        x, weight = build.tensor(first.x), build.tensor(first.weight)
        if linear.addend:
            bias = build.tensor(linear.addend)
        else:  # torch gives no epilogue to a matmul without one
            like = {"dtype": nodes.dtype(x), "device": nodes.value(x).device}
            bias = build.shared(aten.full.default, first.weight.shape[1:], 0, **like)
        return [build.call(linear_gelu, bias, x, weight)]


@register(Phase.GRADIENTS, "linear_gelu")
class GeluGradientFusion(EndsFusion):
    find = staticmethod(find_gelu_gradients)
