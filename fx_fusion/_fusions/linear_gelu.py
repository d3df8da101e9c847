"""A tanh GELU as the epilogue of its matmul."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._forms import tensors_of
from fx_fusion._fusions import gelu_timing
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Fusion
from fx_fusion._fusions.kernel import why_not_in
from fx_fusion._library.linear import linear_gelu
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.linear_gelu import LinearGelu, find_linear_gelu
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

_Site = Site[LinearGelu[View]]


class LinearGeluFusion(Fusion[LinearGelu[View]]):
    flag = "linear_gelu"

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
        return gelu_timing.why_slower(site.form.x.node, site.form.weight.node)

    def excuses(self, reason: str) -> bool:
        return reason.startswith("on this card")  # the same program must run on every card

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        return [build.call(linear_gelu, *map(build.tensor, tensors_of(sites[0].form)))]
