"""Tells the sites that would be slower if they were fused.

Mostly that is because our ops are opaque to Inductor: a neighbour that it would have fused gets a
pass of its own.
"""

from __future__ import annotations

from collections.abc import Container

import torch
from torch.fx import Node

from fx_fusion._compiler.concat import linear_after
from fx_fusion._compiler.gelu_timing import why_slower
from fx_fusion._config import Settings
from fx_fusion._forms import AdaLN, Heads, Role, tensors_of
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument, example_size
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.sites import Site, between
from fx_fusion.patterns.sizes import product
from fx_fusion.patterns.views import View

_LAUNCH_BOUND_VALUES = 2**18  # below this, a kernel takes as long as its launch


def why_not_worthwhile(site: Site, settings: Settings, stored: Container[Node]) -> str | None:
    """`stored` holds the results of all sites."""
    kinds = {part.kind for part in site.parts}
    after = [user for node in site.replaced for user in nodes.consumers(node, nodes.is_view)]
    if kinds == {"linear_gelu"}:
        if nodes.dtype(site.replaced[0]) == torch.float32:
            return "cuBLASLt's GELU is too coarse for float32"
        if all(
            nodes.is_elementwise(user) and not (settings.concat and linear_after(user))
            for user in after
        ):
            return "Inductor fuses the GELU into the elementwise op after it"
        return why_slower(site.form.x.node, site.form.weight.node)
    is_light = kinds in ({"norm_only"}, {"rope_only"})
    if (is_light or _only_narrows(site)) and _stores_its_inputs(site, stored):
        return "Inductor fuses it into the elementwise op before it, which is faster"
    if is_light and all(map(_takes_a_pass, after)):
        return "Inductor fuses it into the elementwise op after it, which saves a pass"
    if kinds == {"rope_only"} and any(map(_has_awkward_halves, site.form.results[0].pieces)):
        return "Inductor is faster at rotating halves that are short, or not 16-byte aligned"
    return None


def _has_awkward_halves(piece: Heads[View]) -> bool:
    half_bytes = piece.x.shape[-1] // 2 * nodes.dtype(piece.x.node).itemsize
    is_split = piece.rotation is not None and not piece.rotation.interleaved
    is_large = example_size(product(piece.x.shape)) >= _LAUNCH_BOUND_VALUES
    return is_split and is_large and (half_bytes < 64 or half_bytes % 16 != 0)


def _takes_a_pass(user: Node) -> bool:
    """Whether `user` is arithmetic, or joins channels. Tokens are joined by the op itself."""
    if op(user) is aten.cat:
        return (argument(user, "dim") + 1) % nodes.value(user).dim() == 0
    return nodes.is_elementwise(user) and op(user) not in nodes.MOVES


def _only_narrows(site: Site) -> bool:
    """Whether it is an AdaLN from float32 to 16 bits, of something other than a residual stream."""
    return isinstance(site.form, AdaLN) and all(
        piece.residual is None
        and nodes.dtype(piece.x.node).itemsize > site.form.dtypes[0].itemsize
        and not _is_a_stream(piece.x.node)
        for piece in site.form.pieces
    )


def _is_a_stream(x: Node) -> bool:
    *_, origin = nodes.origins(x, nodes.MOVES)
    return op(origin) in (aten.add, aten.cat) or not nodes.is_elementwise(origin)


def _stores_its_inputs(site: Site, stored: Container[Node]) -> bool:
    """Whether each input is elementwise work that only an opaque op would force into memory."""
    inner = between(site.replaced, site.leaves)
    return all(
        nodes.is_elementwise(x) and x not in stored and inner.issuperset(nodes.readers(x))
        for x in (view.node for view in tensors_of(site.form, Role.INPUT))
    )
