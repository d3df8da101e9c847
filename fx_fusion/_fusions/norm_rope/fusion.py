"""QK norm and RoPE, with the Q and K of one attention in one launch."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fx_fusion import ops
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Phase, register
from fx_fusion._fusions.kernel import FED_BY_ELEMENTWISE, KernelFusion, stores_its_inputs
from fx_fusion._fusions.norm_rope.form import Heads, NormRope
from fx_fusion._torch.graphs import argument, example_size
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import product
from fx_fusion.patterns.norm_rope.finder import find_norm_rope
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

_Site = Site[NormRope[View]]
_MOST_RESULTS = 3
_LAUNCH_BOUND_VALUES = 2**18  # below this, a kernel takes as long as its launch


@register(Phase.HEADS, "norm_rope")
class NormRopeFusion(KernelFusion[NormRope[View]]):
    counted = ("norm_rope", "norm_only", "rope_only")
    is_differentiable = True

    def find(self, scan: Scan) -> Iterable[_Site | Declined]:
        return find_norm_rope(scan)

    def row_width(self, form: NormRope[View]) -> int:
        return max(
            piece.x.shape[-1] * (piece.x.shape[-2] if piece.norm and piece.norm.across_heads else 1)
            for piece in form.results[0].pieces
        )

    def why_slower(self, site: _Site, context: Context) -> str | None:
        if site.is_second_result or site.kinds not in ({"norm_only"}, {"rope_only"}):
            return None
        if stores_its_inputs(site, context):
            return FED_BY_ELEMENTWISE
        if all(map(_takes_a_pass, _readers(site))):
            return "Inductor fuses it into the elementwise op after it, which saves a pass"
        if site.kinds == {"rope_only"} and any(map(_is_awkward, site.form.results[0].pieces)):
            return "Inductor is faster at rotating halves that are short, or not 16-byte aligned"
        return None

    def shares_launch(self, site: _Site, earlier: Sequence[_Site]) -> bool:
        results = [node for each in earlier for node in each.replaced]
        same_device = nodes.value(site.replaced[0]).device == nodes.value(results[0]).device
        if len(earlier) == _MOST_RESULTS or not same_device:
            return False
        theirs = {node for each in earlier for node in (*each.leaves, *_readers(each))}
        is_related = not theirs.isdisjoint((*site.leaves, *_readers(site)))
        return is_related and not nodes.depends(site.leaves, results)

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        return self.call(NormRope(tuple(site.form.results[0] for site in sites)), build)

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        q, k, rope = draw(2, 33, 6, 128), draw(2, 33, 2, 128), (draw(33, 128), draw(33, 128))
        return torch.cat(ops.norm_rope(q, k, rope=rope, q_weight=draw(128), k_weight=draw(128)), 2)


def _readers(site: _Site) -> list[Node]:
    return nodes.consumers(site.replaced[0], nodes.is_view)


def _is_awkward(piece: Heads[View]) -> bool:
    half_bytes = piece.x.shape[-1] // 2 * nodes.dtype(piece.x.node).itemsize
    is_split = piece.rotation is not None and not piece.rotation.interleaved
    is_large = example_size(product(piece.x.shape)) >= _LAUNCH_BOUND_VALUES
    return is_split and is_large and (half_bytes < 64 or half_bytes % 16 != 0)


def _takes_a_pass(user: Node) -> bool:
    """Whether `user` is arithmetic, or joins channels. Tokens are joined by the op itself."""
    if op(user) is aten.cat:
        return (argument(user, "dim") + 1) % nodes.value(user).dim() == 0
    return nodes.is_elementwise(user) and op(user) not in nodes.MOVES
