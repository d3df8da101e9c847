"""Decides which recognised sites are fused. Each refusal is a reason for the report."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Graph, Node

from fx_fusion._compiler import inductor
from fx_fusion._compiler.payoff import why_not_worthwhile
from fx_fusion._config import Settings
from fx_fusion._forms import ACTIVATION_DTYPES, AdaLN, NormRope, Role, tensors_of
from fx_fusion._runtime import nvrtc
from fx_fusion.patterns import nodes
from fx_fusion.patterns.linear_gelu import LinearGelu
from fx_fusion.patterns.nodes import aten
from fx_fusion.patterns.readers import rigid_nodes
from fx_fusion.patterns.recognise import live_nodes
from fx_fusion.patterns.sites import Site

WIDEST_ROW = 16384
FLAGS = {NormRope: "norm_rope", AdaLN: "adaln", LinearGelu: "linear_gelu"}
Unable = Mapping[torch.device, str | None]  # why the kernels cannot run on a device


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


def decide(graph: Graph, settings: Settings, unable: Unable, sites: Sequence[Site]) -> None:
    """Sets `declined` on each site that is to be left to Inductor."""
    rigid = rigid_nodes(graph)
    first_write = next((node for node in graph.nodes if nodes.writes(node)), None)
    stored = {node for site in sites for node in site.replaced}
    has_streams = _has_streams(graph)
    for site in sites:
        if site.declined:
            continue
        if reason := unable.get(nodes.value(site.replaced[0]).device):
            site.declined = reason
        elif not is_wanted(site, settings):
            site.declined = f"fx_fusion.config.{_flag(site)} is off"
        elif inductor.config.emulate_precision_casts:
            site.declined = "emulate_precision_casts asks for roundings that the kernels skip"
        elif has_streams:
            site.declined = "the graph runs on several streams, and a fused op runs on one"
        elif any(each.node in rigid and not each.keeps_strides for each in site.outputs):
            site.declined = "its result would have other strides, and a reader may depend on them"
        elif first_write is not None and first_write < max(site.replaced):
            site.declined = "the graph writes to a tensor before the site ends"
        else:
            site.declined = _why_unsupported(site) or why_not_worthwhile(site, settings, stored)
    while _decline_shared(graph, sites):
        pass


def removable_cats(graph: Graph, settings: Settings, unable: Unable) -> list[Node]:
    """The concatenations that `concat.py` may try to remove."""
    if not settings.concat or inductor.config.emulate_precision_casts or _has_streams(graph):
        return []
    cats = graph.find_nodes(op="call_function", target=aten.cat.default)
    return [cat for cat in cats if not unable.get(nodes.value(cat).device)]


def _flag(site: Site) -> str:
    return FLAGS[type(site.form)]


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
