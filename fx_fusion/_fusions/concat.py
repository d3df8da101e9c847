"""Matmuls that write or read the parts of a concatenation, so that it is no copy."""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._forms import map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._fusions.linear_sum import emit_sum
from fx_fusion._library.linear import joined_rows, linear_cat
from fx_fusion.patterns.concat import Concat, JoinedRows, find_concat
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site


class ConcatFusion(Fusion[Concat]):
    flag = "concat"

    def find(self, scan: Scan) -> Iterable[Site[Concat] | Declined]:
        return find_concat(scan)

    def why_not(self, site: Site[Concat]) -> str | None:
        if not isinstance(site.form, JoinedRows) and nodes.dtype(site.replaced[0]) == torch.float16:
            return "in float16, a partial sum could overflow where the whole does not"
        return None

    def excuses(self, reason: str) -> bool:
        return True

    def emit(self, sites: Sequence[Site[Concat]], build: Builder) -> list[Node]:
        if isinstance(sites[0].form, Linear):
            return [emit_sum(sites[0].form, build)]
        form = map_tensors(sites[0].form, lambda view, _: build.tensor(view))
        if isinstance(form, JoinedRows):
            # Inductor leaves open by itself only where these two write.
            is_open = all(nodes.op(each) in (aten.mm, aten.addmm) for each in form.matmuls)
            return [build.call(aten.cat.default if is_open else joined_rows, form.matmuls)]
        return [build.call(linear_cat, form.bias, form.parts, form.weight)]
