"""What can be done for a residual stream only once autograd has run."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.common import Choice, Coefficient
from fx_fusion._forms.form import map_tensors
from fx_fusion._fusions.adaln.form import Rows
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Phase, register
from fx_fusion._fusions.kernel import EndsFusion
from fx_fusion.patterns.adaln.gate_gradients import find_gate_gradients
from fx_fusion.patterns.adaln.sums_again import find_sums_again
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site


@register(Phase.GRADIENTS, "adaln")
class GateGradientFusion(EndsFusion):
    def find(self, scan: Scan) -> Iterable[Site[Any]]:
        return find_gate_gradients(scan)


@register(Phase.SOURCES, "adaln")
class SumAgainFusion(EndsFusion):
    def find(self, scan: Scan) -> Iterable[Site[Any]]:
        return find_sums_again(scan)

    def emit(self, sites: Sequence[Site[Any]], build: Builder) -> list[Node]:
        if not isinstance(sites[0].form, Rows):
            return super().emit(sites, build)
        piece = map_tensors(sites[0].form, lambda view, _: build.tensor(view))
        return [_sum_of(piece, nodes.dtype(sites[0].replaced[0]), build)]


def _sum_of(piece: Any, dtype: torch.dtype, build: Builder) -> Node:
    add = functools.partial(build.call, aten.add.Tensor)
    cast = functools.partial(build.call, prims.convert_element_type.default)

    def wide(term: Node | Choice[Node]) -> Node:
        if isinstance(term, Choice):
            return build.call(aten.where.self, term.mask, wide(term.chosen), wide(term.otherwise))
        return term if nodes.dtype(term) == torch.float32 else cast(term, torch.float32)

    def gated(x: Node, gate: Coefficient[Node]) -> Node:
        value = functools.reduce(add, map(wide, gate.terms))
        value = add(value, gate.constant) if gate.constant else value
        value = build.call(aten.tanh.default, value) if gate.tanh else value
        return build.call(aten.mul.Tensor, x, value)

    branch = functools.reduce(gated, piece.residual.gates, wide(piece.x))
    return cast(add(branch, wide(piece.residual.base)), dtype)
