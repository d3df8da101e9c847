"""Decides which recognised sites are fused. Each refusal is a reason for the report."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch.fx import Graph, GraphModule, Node

from fx_fusion._compiler import inductor
from fx_fusion._compiler.payoff import why_not_worthwhile
from fx_fusion._config import Settings
from fx_fusion._forms import ACTIVATION_DTYPES, AdaLN, NormRope, Role, tensors_of
from fx_fusion._library.linear import linear_cat, linear_gelu
from fx_fusion._runtime import nvrtc
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import schema
from fx_fusion.patterns.linear_gelu import LinearGelu
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.recognise import live_nodes
from fx_fusion.patterns.sites import Site

WIDEST_ROW = 16384
FLAGS = {NormRope: "norm_rope", AdaLN: "adaln", LinearGelu: "linear_gelu"}
_READS_STRIDES = {
    aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter,
    aten.resize, aten.resize_as, aten.set, aten.set_, aten.sym_stride, aten.sym_storage_offset,
}  # fmt: skip
_ALWAYS_ROW_MAJOR = {
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten.sym_size,
    linear_cat.overloadpacket, linear_gelu.overloadpacket,
}  # fmt: skip


def why_unable(device: torch.device, settings: Settings) -> str | None:
    if device.type not in settings.devices:
        return (
            f"the tensors are on {device.type}, and fx_fusion.config.devices is {settings.devices}"
        )
    if device.type != "cuda":
        return None
    if torch.version.hip is None and torch.cuda.is_available():
        arch = nvrtc.arch_of(device)
        if arch < nvrtc.OLDEST_ARCH:
            return f"the GPU is sm_{arch}, and the kernels start at sm_{nvrtc.OLDEST_ARCH}"
    return nvrtc.why_unavailable()


def environment() -> str:
    """What `why_unable` depends on that Inductor's cache key does not cover."""
    return str(nvrtc.why_unavailable())


def warn_if_unable(tensors: Sequence[torch.Tensor], settings: Settings) -> None:
    devices = {tensor.device for tensor in tensors if tensor.dim() > 0}
    reasons = [why_unable(device, settings) for device in sorted(devices, key=str)]
    # A GPU model may well have a graph or two on the CPU, which is not worth a warning.
    is_expected = torch.cuda.is_initialized() and all(each.type == "cpu" for each in devices)
    if reasons and all(reasons) and not is_expected:
        _warn_once(str(reasons[-1]))


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"fx_fusion is compiling with stock Inductor: {reason}", stacklevel=2)


def is_wanted(site: Site, settings: Settings) -> bool:
    """False for a site whose fusion the user has turned off."""
    is_adaln = any(part.kind in ("modulate", "residual_norm") for part in site.parts)
    return getattr(settings, _flag(site) if site.form else "adaln" if is_adaln else "norm_rope")


def decide(graph: Graph, sites: Sequence[Site], settings: Settings) -> None:
    """Sets `declined` on each site that is to be left to Inductor."""
    fixed = stride_sensitive(graph)
    first_write = next((node for node in graph.nodes if writes(node)), None)
    stored = {node for site in sites for node in site.replaced}
    has_streams = _has_streams(graph)
    for site in sites:
        if site.declined:
            continue
        if not is_wanted(site, settings):
            site.declined = f"fx_fusion.config.{_flag(site)} is off"
        elif inductor.config.emulate_precision_casts:
            site.declined = "emulate_precision_casts asks for roundings that the kernels skip"
        elif has_streams:
            site.declined = "the graph runs on several streams, and a fused op runs on one"
        elif fixed.intersection(site.replaced):
            site.declined = "as_strided, or a like op, depends on the strides of its result"
        elif first_write is not None and first_write < max(site.replaced):
            site.declined = "the graph writes to a tensor before the site ends"
        else:
            site.declined = _why_unsupported(site) or why_not_worthwhile(site, settings, stored)
    while _decline_shared(graph, sites):
        pass


def removable_cats(graph: Graph, settings: Settings) -> list[Node]:
    """The concatenations that `concat.py` may try to remove."""
    if not settings.concat or inductor.config.emulate_precision_casts or _has_streams(graph):
        return []
    fixed = stride_sensitive(graph)
    return [node for node in graph.nodes if op(node) is aten.cat and node not in fixed]


def reads_strides(node: Node) -> bool:
    """Whether the node, or one in a subgraph that it calls, goes by its input's place in memory."""
    root = node.graph.owning_module
    called = [attrgetter(str(n.target))(root) for n in node.all_input_nodes if n.op == "get_attr"]
    inner = [n for each in called if isinstance(each, GraphModule) for n in each.graph.nodes]
    return op(node) in _READS_STRIDES or any(map(reads_strides, inner))


def stride_sensitive(graph: Graph) -> set[Node]:
    """The nodes whose strides could change the graph's values."""
    roots = [node for node in graph.nodes if reads_strides(node)]

    def inputs(node: Node) -> Sequence[Node]:
        # Nearly any other op, attention too, may lay out its result as its input is.
        return () if op(node) in _ALWAYS_ROW_MAJOR else node.all_input_nodes

    return set(nodes.ancestors(roots, inputs))


def _flag(site: Site) -> str:
    return FLAGS[type(site.form)]


def writes(node: Node) -> bool:
    return schema(node) is not None and schema(node).is_mutable


def _has_streams(graph: Graph) -> bool:
    return len({(node.meta.get("custom") or {}).get("stream") or 0 for node in graph.nodes}) > 1


def _why_unsupported(site: Site) -> str | None:
    inputs = [*tensors_of(site.form, Role.INPUT)]
    for node in (*(view.node for view in inputs), *site.replaced):
        if nodes.dtype(node) not in ACTIVATION_DTYPES:
            return f"it is in {nodes.dtype(node)}, and the kernels compute in float32"
    if isinstance(site.form, LinearGelu):
        return None
    for view in inputs:
        across = isinstance(site.form, NormRope) and any(
            piece.norm and piece.norm.across_heads and piece.x is view
            for piece in site.form.results[0].pieces
        )
        width = view.shape[-1] * (view.shape[-2] if across else 1)
        if width > WIDEST_ROW:
            return f"its rows have {width} channels, and the limit is {WIDEST_ROW}"
    return None


def _decline_shared(graph: Graph, sites: Sequence[Site]) -> bool:
    """Declines the sites whose work Inductor would have to do as well. True if there were any."""
    live = live_nodes(graph, sites)
    shared = [site for site in sites if not site.declined and site.core & live]
    for site in shared:
        site.declined = (
            "a value inside it is needed elsewhere; if that is the backward pass, "
            "run inference under torch.no_grad()"
        )
    return bool(shared)
