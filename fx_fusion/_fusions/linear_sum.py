"""Adapters that accumulate in their base layer's matmul, so that their sum is no pass."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch.fx import Node

from fx_fusion._forms import map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._fusions.kernel import why_not_in
from fx_fusion._library.linear import linear_sum, linear_sum_
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear
from fx_fusion.patterns.linear_sum import find_linear_sums
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site

_Site = Site[Linear[View]]


class LinearSumFusion(Fusion[Linear[View]]):
    flag = "linear_sum"
    twins: ClassVar = {linear_sum: linear_sum_}
    goes_first = True  # the others then see one matmul, as without adapters

    def find(self, scan: Scan) -> Iterable[_Site]:
        return find_linear_sums(scan)

    def why_not(self, site: _Site) -> str | None:
        if (dtype := nodes.dtype(site.replaced[0])) != torch.float16:
            return why_not_in(dtype)
        # Inductor scales in float32, where what the base takes back may pass float16's limit.
        if any(each.scale or abs(each.alpha) > 1 for each in site.form.products):
            return "in float16, a scale that may exceed 1 could overflow where the sum does not"
        return None

    def excuses(self, reason: str) -> bool:
        return True

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        return [emit_sum(sites[0].form, build)]


def emit_sum(linear: Linear[View], build: Builder, *, gelu: bool = False) -> Node:
    form = map_tensors(linear, lambda view, _: build.tensor(view))
    # The scale goes on the narrow side of its matmul.
    xs = [build.call(aten.mul.Tensor, p.x, p.scale) if p.scale else p.x for p in form.products]
    weights, alphas = ([getattr(p, name) for p in form.products] for name in ("weight", "alpha"))
    return build.call(linear_sum, form.addend, xs, weights, alphas, gelu)
