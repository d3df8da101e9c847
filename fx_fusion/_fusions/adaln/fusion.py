"""AdaLN, and the residual sum in front of it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from fx_fusion import ops
from fx_fusion._fusions.adaln.form import AdaLN
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Phase, register
from fx_fusion._fusions.kernel import FED_BY_ELEMENTWISE, KernelFusion, stores_its_inputs
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.adaln.finder import find_adaln
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

_Site = Site[AdaLN[View]]


@register(Phase.ROWS, "adaln")
class AdaLNFusion(KernelFusion[AdaLN[View]]):
    counted = ("modulate",)
    is_differentiable = True

    def find(self, scan: Scan) -> Iterable[_Site | Declined]:
        return find_adaln(scan)

    def row_width(self, form: AdaLN[View]) -> int:
        return form.pieces[0].x.shape[-1]

    def why_slower(self, site: _Site, context: Context) -> str | None:
        is_light = _only_narrows(site.form)
        return FED_BY_ELEMENTWISE if is_light and stores_its_inputs(site, context) else None

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        x, residual, (scale, shift) = draw(2, 33, 3072), draw(2, 33, 3072), draw(2, 2, 1, 3072)
        # No gate: with one, the stored sum may round the other way, and the norm carry that on.
        return torch.cat(ops.adaln(x, scale, shift, residual=residual))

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
