"""A tanh GELU as the epilogue of its matmul."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch.fx import Graph, Node

from fx_fusion._fusions import gelu_timing
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Fusion
from fx_fusion._fusions.gelu_gradients import fuse_gelu_gradients
from fx_fusion._fusions.kernel import why_not_in
from fx_fusion._fusions.linear_sum import emit_sum
from fx_fusion._library.backward import activation as backward
from fx_fusion._library.linear import linear_gelu
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear
from fx_fusion.patterns.linear_gelu import find_linear_gelu
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

_Site = Site[Linear[View]]


class LinearGeluFusion(Fusion[Linear[View]]):
    flag = "linear_gelu"
    twins: ClassVar = {backward.functional: backward.in_place}

    def find(self, scan: Scan) -> Iterable[_Site | Declined]:
        return find_linear_gelu(scan)

    def refine(self, graph: Graph) -> None:
        fuse_gelu_gradients(graph)

    def why_not(self, site: _Site) -> str | None:
        if (dtype := nodes.dtype(site.replaced[0])) == torch.float32:
            return "cuBLASLt's GELU is too coarse for float32"
        return why_not_in(dtype)

    def why_slower(self, site: _Site, context: Context) -> str | None:
        after = nodes.consumers(site.replaced[0], nodes.is_view)
        if all(nodes.is_elementwise(user) and user not in context.absorbed for user in after):
            return "Inductor fuses the GELU into the elementwise op after it"
        last = site.form.products[-1]
        return gelu_timing.why_slower(last.x.node, last.weight.node)

    def excuses(self, reason: str) -> bool:
        return reason.startswith("on this card")  # the same program must run on every card

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        linear = sites[0].form
        first, *others = linear.products
        if others or first.alpha != 1 or (linear.addend and len(linear.addend.shape) > 1):
            return [emit_sum(linear, build, gelu=True)]
        x, weight = build.tensor(first.x), build.tensor(first.weight)
        if linear.addend:
            bias = build.tensor(linear.addend)
        else:  # torch gives no epilogue to a matmul without one
            like = {"dtype": nodes.dtype(x), "device": nodes.value(x).device}
            bias = build.shared(aten.full.default, first.weight.shape[1:], 0, **like)
        return [build.call(linear_gelu, bias, x, weight)]
