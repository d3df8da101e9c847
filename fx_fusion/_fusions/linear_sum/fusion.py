"""Adapters that accumulate in their base layer's matmul, so that their sum is no pass."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._forms.form import map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion, Phase, register
from fx_fusion._fusions.linear_sum.op import linear_sum
from fx_fusion._fusions.matmuls import emit_sum
from fx_fusion._torch.graphs import Stage, example_size, stage_of
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear, Product
from fx_fusion.patterns.linear_sum.finder import find_linear_sums
from fx_fusion.patterns.linear_sum.thin_matmuls import LARGE, THIN, Abreast, find_thin_matmuls
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site, between, why_not_in

_Form = Linear[View] | Abreast[View]


@register(Phase.LAYERS, "linear_sum")
class LinearSumFusion(Fusion[_Form]):
    """The later phases then see one matmul, as without adapters."""

    def find(self, scan: Scan) -> Iterable[Site[_Form]]:
        sums = list(find_linear_sums(scan))
        if not (sums and scan.trains):
            return sums
        taken = {node for site in sums for node in between(site.replaced, site.leaves)}
        return [*sums, *find_thin_matmuls(scan.graph, taken)]

    def why_not(self, site: Site[_Form]) -> str | None:
        dtype = nodes.dtype(site.replaced[0])
        if isinstance(site.form, Abreast):
            return why_not_in(dtype)
        limits = torch.finfo(torch.float32)
        if not all(limits.tiny <= abs(each.alpha) <= limits.max for each in site.form.products):
            return "its scale is 0 or no float32, and cuBLAS would skip a product that may hold NaN"
        if dtype != torch.float16:
            return why_not_in(dtype)
        # Inductor scales in float32, where what the base takes back may pass float16's limit.
        if any(each.scale or abs(each.alpha) > 1 for each in site.form.products):
            return "in float16, a scale that may exceed 1 could overflow where the sum does not"
        return None

    def emit(self, sites: Sequence[Site[_Form]], build: Builder) -> list[Node]:
        form = sites[0].form
        if isinstance(form, Abreast):
            return _emit_abreast(map_tensors(form, lambda view, _: build.tensor(view)), build)
        if stage_of(build.graph) is Stage.BACKWARD:
            form = _with_one_thin_product(form, build)
        return [emit_sum(linear_sum, form, build)]


def _with_one_thin_product(linear: Linear[View], build: Builder) -> Linear[View]:
    """Each thin product is a pass over the sum."""
    first = linear.products[0]

    def is_like_the_first(each: Product[View]) -> bool:
        return (
            example_size(each.x.shape[1]) <= THIN and each.alpha == first.alpha and not each.scale
        )

    thin = list(itertools.takewhile(is_like_the_first, linear.products))
    if len(thin) < 2 or example_size(first.x.shape[0] * first.weight.shape[1]) < LARGE:
        return linear
    x = build.call(aten.cat.default, [build.tensor(each.x) for each in thin], 1)
    weight = build.call(aten.cat.default, [build.tensor(each.weight) for each in thin], 0)
    joined = Product(View.whole(x), View.whole(weight), first.alpha)
    return linear.with_products([joined, *linear.products[len(thin) :]])


def _emit_abreast(form: Abreast[Node], build: Builder) -> list[Node]:
    """The results are always columns of the one matmul, so Inductor cannot drop their copies."""

    def turned(x: Node) -> Node:
        return build.call(aten.permute.default, x, (1, 0)) if form.is_on_the_right else x

    others = list(map(turned, form.others))
    whole = build.call(aten.mm.default, turned(form.x), build.call(aten.cat.default, others, 1))
    edges = itertools.accumulate((nodes.shape(each)[1] for each in others), initial=0)
    parts = (build.call(aten.slice.Tensor, whole, 1, *ends) for ends in itertools.pairwise(edges))
    dense = {"memory_format": torch.contiguous_format}
    return [build.call(aten.clone.default, turned(part), **dense) for part in parts]
