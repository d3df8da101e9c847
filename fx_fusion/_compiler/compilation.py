"""One compilation with our passes, by the backend or by plain `torch.compile`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fx_fusion._compiler import devices, gradients, passes, safety_net
from fx_fusion._config import config, current_settings
from fx_fusion._inductor import wrappers

Options = dict[str, Any]
Compile = Callable[[Options], Any]
_patch = contextlib.ExitStack()


def compile_fused(inputs: Sequence[Any], given: Options, stock: Compile) -> Any:
    """`stock` compiles the graph of `inputs` with the options that it is given."""
    settings = current_settings()
    # The passes warn too, but do not run on a cache hit.
    devices.warn_if_unable([each for each in inputs if isinstance(each, torch.Tensor)], settings)
    return safety_net.first_ours(
        lambda: gradients.watched(stock, given | passes.hooks(settings, given), inputs),
        lambda: stock(given | passes.without_ours(given)),
    )


def join_plain_compile(enabled: bool) -> None:
    """Gives `backend="inductor"` our passes, or takes them away again.

    Inductor's global config would not do: it is kept for each thread, and whoever sets a pass
    there or in `options` replaces ours.
    """

    def handle(inputs: Sequence[Any], given: Options, stock: Compile) -> Any:
        return compile_fused(inputs, given, stock) if config.enabled else stock(given)

    _patch.close()
    if enabled:
        _patch.enter_context(wrappers.intercepting(handle))
