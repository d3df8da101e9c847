"""What can be done for a residual stream only once autograd has run."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fx_fusion._fusions.adaln.form import Rows
from fx_fusion._fusions.adaln.op import reference_sum
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Phase, register
from fx_fusion._fusions.kernel import EndsFusion
from fx_fusion.patterns.adaln.gate_gradients import find_gate_gradients
from fx_fusion.patterns.adaln.sums_again import find_sums_again
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.site import Site


@register(Phase.GRADIENTS, "adaln")
class GateGradientFusion(EndsFusion):
    find = staticmethod(find_gate_gradients)


@register(Phase.SOURCES, "adaln")
class SumAgainFusion(EndsFusion):
    find = staticmethod(find_sums_again)

    def emit(self, sites: Sequence[Site[Any]], build: Builder) -> list[Node]:
        if not isinstance(sites[0].form, Rows):
            return super().emit(sites, build)
        dtype = nodes.dtype(sites[0].replaced[0])
        return [build.inline(lambda piece: reference_sum(piece).to(dtype), sites[0].form)]
