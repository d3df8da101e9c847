"""One compilation with our passes, by the backend or by plain `torch.compile`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fx_fusion._compiler import devices, gradients, passes, safety_net
from fx_fusion._config import config, current_settings
from fx_fusion._torch import inductor, wrappers

Options = dict[str, Any]
_patch = contextlib.ExitStack()


def compile_fused(module: GraphModule, inputs: Sequence[Any], given: Options, **naming: Any) -> Any:
    settings, theirs = current_settings(), passes.without_ours(given)
    # The passes warn too, but do not run on a cache hit.
    devices.warn_if_unable([each for each in inputs if isinstance(each, torch.Tensor)], settings)
    stock: Any = functools.partial(wrappers.compile_graph, module, inputs, **naming)
    ours = functools.partial(stock, backward=functools.partial(_compile_backward, theirs))
    listener = gradients.warn_if_sites_are_lost if gradients.looks_like_inference(inputs) else None
    hooks = passes.hooks(settings, given, listener)
    return safety_net.first_ours(lambda: ours(given | hooks), lambda: stock(given | theirs))


def _compile_backward(theirs: Options, module: GraphModule, stock: Callable[..., Any]) -> Any:
    """The forward's ops have left theirs in it, which Inductor can call as it does any others."""
    untouched = copy.deepcopy(module)
    return safety_net.first_ours(
        lambda: stock(module), lambda: inductor.config.patch(theirs)(stock)(untouched)
    )


def join_plain_compile(enabled: bool) -> None:
    """Gives `backend="inductor"` our passes, or takes them away again.

    Inductor's global config would not do: it is kept for each thread, and whoever sets a pass
    there or in `options` replaces ours.
    """
    _patch.close()
    if enabled:
        _patch.enter_context(wrappers.intercepting(compile_fused, lambda: config.enabled))
