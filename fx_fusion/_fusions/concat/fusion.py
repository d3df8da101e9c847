"""Matmuls that write or read the parts of a concatenation, so that it is no copy."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._forms.form import map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.concat.op import joined_rows, linear_cat
from fx_fusion._fusions.fusion import Fusion, Phase, register
from fx_fusion._fusions.matmuls import emit_sum
from fx_fusion._torch import lowering
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.concat.finder import Concat, find_concat
from fx_fusion.patterns.concat.sliced import find_sliced_matmuls
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear, Product, is_a_sum
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site


@register(Phase.JOINS, "concat")
class ConcatFusion(Fusion[Concat]):
    def find(self, scan: Scan) -> Iterable[Site[Concat] | Declined]:
        return [*find_concat(scan), *find_sliced_matmuls(scan)]

    def why_not(self, site: Site[Concat]) -> str | None:
        if isinstance(site.form, Linear) and nodes.dtype(site.replaced[0]) == torch.float16:
            return "in float16, a partial sum could overflow where the whole does not"
        return None

    def excuses(self, reason: str) -> bool:
        return True

    def emit(self, sites: Sequence[Site[Concat]], build: Builder) -> list[Node]:
        (site,) = sites
        if isinstance(site.form, Linear):
            return [_layer_of_parts(site.form, site.replaced[0], build)]
        form = map_tensors(site.form, lambda view, _: build.tensor(view))
        if isinstance(form, Product):
            return [build.call(aten.mm.default, form.x, form.weight)]
        # Inductor leaves open by itself only where these two write.
        if all(nodes.op(each) in (aten.mm, aten.addmm) for each in form.matmuls):
            return [build.call(aten.cat.default, form.matmuls)]
        lowering.lower_with(
            call := build.call(joined_rows, form.matmuls), lowering.as_concatenation
        )
        return [call]


def _layer_of_parts(form: Linear[View], layer: Node, build: Builder) -> Node:
    if is_a_sum(layer):
        return emit_sum(layer.target, form, build)
    bias, weight = form.addend and build.tensor(form.addend), form.products[0].weight.node
    parts = [build.tensor(each.x) for each in form.products]
    return build.call(linear_cat, bias, parts, build.current(weight))
