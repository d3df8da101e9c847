"""AdaLN, and the residual sum in front of it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch.fx import Graph, Node

from fx_fusion._forms import AdaLN
from fx_fusion._fusions import adaln_training
from fx_fusion._fusions.bias_gradients import absorb_bias_gradients
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.casts import absorb_casts
from fx_fusion._fusions.fusion import Context
from fx_fusion._fusions.gate_gradients import fuse_gate_gradients
from fx_fusion._fusions.kernel import FED_BY_ELEMENTWISE, KernelFusion, stores_its_inputs
from fx_fusion._library import adaln as library
from fx_fusion._library.backward.adaln import functional as backward
from fx_fusion.patterns.adaln.finder import find_adaln
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

_Site = Site[AdaLN[View]]


class AdaLNFusion(KernelFusion[AdaLN[View]]):
    flag = "adaln"
    op = library.functional
    twins: ClassVar = {library.functional: library.in_place}
    counted = ("modulate",)
    is_differentiable = True

    def find(self, scan: Scan) -> Iterable[_Site | Declined]:
        return find_adaln(scan)

    def row_width(self, form: AdaLN[View]) -> int:
        return form.pieces[0].x.shape[-1]

    def why_slower(self, site: _Site, context: Context) -> str | None:
        is_light = _only_narrows(site.form)
        return FED_BY_ELEMENTWISE if is_light and stores_its_inputs(site, context) else None

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        return self.call(sites[0].form, build)

    def refine(self, graph: Graph) -> None:
        absorb_casts(graph)
        adaln_training.add_sums_again(graph)
        adaln_training.absorb_gradient_sums(graph)
        adaln_training.widen_gradients(graph)
        fuse_gate_gradients(graph)
        absorb_bias_gradients(graph, backward)

    def rows(self, view: View, build: Builder) -> Node:
        if _has_pending_bias(source := build.current(view.node)):
            wide = build.shared(prims.convert_element_type.default, source, torch.float32)
            view = replace(view, node=wide)
        return super().rows(view, build)


def _only_narrows(form: AdaLN[View]) -> bool:
    """Whether it goes from float32 to 16 bits, on something other than a residual stream."""
    return all(
        piece.residual is None
        and nodes.dtype(piece.x.node).itemsize > form.dtypes[0].itemsize
        and not _is_a_stream(piece.x.node)
        for piece in form.pieces
    )


def _is_a_stream(x: Node) -> bool:
    *_, origin = nodes.origins(x, nodes.MOVES)
    return op(origin) in (aten.add, aten.cat) or not nodes.is_elementwise(origin)


def _has_pending_bias(node: Node) -> bool:
    """Whether `node` is a convolution's result, whose bias Inductor adds only where it is read.

    Rounding that sum would move a channel the same way in every token and every denoising step,
    which in Wan's patch embedding raises the final error by 40%.
    """
    *_, origin = nodes.origins(node, nodes.MOVES - nodes.JOINS)
    is_biased = op(origin) is aten.convolution and argument(origin, "bias") is not None
    return is_biased and nodes.dtype(node).itemsize < 4
