"""Quantisers: as the sink of a norm, or with their activation in a kernel of their own."""

import operator
from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor
from torch.fx import Node

from fx_fusion import ops
from fx_fusion._forms.form import Role, tensors_of
from fx_fusion._fusions.activation.form import Activation
from fx_fusion._fusions.fusion import Context, Phase, register
from fx_fusion._fusions.kernel import FED_BY_ELEMENTWISE, KernelFusion
from fx_fusion.patterns.activation import find_activations
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.read_scales import WIDEST_ROW
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, is_attention, op
from fx_fusion.patterns.graph.readers import REDUCTIONS
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site, between

_Site = Site[Activation[View]]


@register(Phase.ACTIVATIONS, "quantise")
class QuantiseFusion(KernelFusion[Activation[View]]):
    widest_row = WIDEST_ROW

    def find(self, scan: Scan) -> Iterable[_Site | Declined]:
        return find_activations(scan)

    def row_width(self, form: Activation[View]) -> int:
        return sum(piece.x.shape[-1] for piece in form.pieces)

    def why_slower(self, site: _Site, context: Context) -> str | None:
        inputs, inner = (
            [*tensors_of(site.form, Role.INPUT, Role.STREAM)],
            between(site.replaced, site.leaves),
        )
        if any(_is_only_for(view.node, inner, context) for view in inputs):
            return FED_BY_ELEMENTWISE
        after = nodes.consumers(site.replaced[-1], nodes.is_view)
        is_static = bool(site.form.sink and not site.form.sink.scales)
        if (
            after
            and all(_is_absorbing(user, is_static) for user in after)
            and site.kinds == {"quantise"}
        ):
            return "Inductor fuses it into the elementwise op after it, which saves a pass"
        return None

    def excuses(self, reason: str) -> bool:
        return True

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        # No activation: a value may then round the other way, and its code differ by an eighth.
        codes, scales = ops.quantise(draw(2, 33, 3072), gate=draw(2, 33, 3072))
        return torch.cat([codes.float(), scales], -1)


def _is_only_for(x: Node, inner: Container[Node], context: Context) -> bool:
    """Whether `x` is work that only an opaque op would force into memory."""
    is_work = (nodes.is_elementwise(x) or op(x) in REDUCTIONS) and nodes.is_float(x)
    if not is_work or x in context.stored:
        return False
    if any(
        map(
            is_attention,
            nodes.origins(x, {*nodes.RESHAPES, aten.permute, aten.clone, operator.getitem}),
        )
    ):
        return False  # it lays out its result as Q is, and then there is nothing to copy
    readers = nodes.consumers(x, lambda user: op(user) in nodes.SAME_VALUES)
    return all(user in inner or user in context.cores for user in readers)


def _is_absorbing(user: Node, is_static: bool) -> bool:
    """Codes that are dequantised again, or written into a cache."""
    if is_static and op(user) in (aten.index_put, aten.copy, *nodes.JOINS):
        return True
    return nodes.is_elementwise(user) and nodes.is_float(user) and nodes.dtype(user).itemsize > 1
