"""One warning for inference that loses its sites because gradients are on.

No pass runs on a cache hit. So a graph that looks like such inference is first compiled under a
cache key of its own, by a pass that gives up if a site is lost. Only graphs that lose nothing
are ever stored under that key, and so a hit needs no warning.
"""

import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph

from fx_fusion._compiler import passes, pipeline
from fx_fusion._compiler.decide import NEEDED_BY_BACKWARD
from fx_fusion._inductor import tracing

_is_watching = ContextVar("is_watching", default=False)  # a backward graph is compiled later
_has_warned = False


class _SitesLost(BaseException):
    """Leaves Inductor, which would wrap an ordinary exception."""


class _WatchingPass(passes.FusePass):
    def run(self, graph: Graph) -> None:
        outcomes = pipeline.fuse(graph, self.settings)
        if _is_watching.get() and any(each.row.reason == NEEDED_BY_BACKWARD for each in outcomes):
            raise _SitesLost


def watched(stock: Callable[..., Any], options: dict[str, Any], inputs: Sequence[Any]) -> Any:
    """`stock(options)`, where `options` has our passes."""
    global _has_warned
    if _has_warned or not _looks_like_inference(inputs):
        return stock(options)
    ours, token = options[passes.PRE], _is_watching.set(True)
    try:
        return stock(options | {passes.PRE: _WatchingPass(ours.settings, ours.theirs)})
    except _SitesLost:
        _has_warned = True
    finally:
        _is_watching.reset(token)
    warnings.warn(
        "fx_fusion leaves sites unfused because gradients are on, though the model is in eval "
        "mode. Run inference under torch.no_grad() or torch.inference_mode().",
        stacklevel=2,
    )
    return stock(options)


def _looks_like_inference(inputs: Sequence[Any]) -> bool:
    """Whoever froze a weight, or asked for an input's gradient, means to have gradients."""
    floats = [each for each in inputs if isinstance(each, Tensor) and each.is_floating_point()]
    weights = [each for each in floats if isinstance(each, nn.Parameter)]
    if not (torch.is_grad_enabled() and weights and all(each.requires_grad for each in weights)):
        return False
    if any(x.requires_grad and x.is_leaf and not isinstance(x, nn.Parameter) for x in floats):
        return False
    modules = tracing.traced_modules()
    return bool(modules) and not any(each.training for each in modules)
