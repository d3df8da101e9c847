"""One compilation with our passes, by the backend or by plain `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fx_fusion._compiler import inductor, passes, policy, safety_net
from fx_fusion._config import config, current_settings

Options = dict[str, Any]
Compile = Callable[[Options], Any]


def compile_fused(inputs: Sequence[Any], given: Options, stock: Compile) -> Any:
    """`stock` compiles the graph of `inputs` with the options that it is given."""
    settings = current_settings()
    # The passes warn too, but do not run on a cache hit.
    policy.warn_if_unable([each for each in inputs if isinstance(each, torch.Tensor)], settings)
    return safety_net.first_ours(
        lambda: stock(given | passes.hooks(settings, given)),
        lambda: stock(given | passes.without_ours(given)),
    )


@functools.cache
def join_plain_compile() -> None:
    """From now on, `backend="inductor"` gets our passes whenever `config.enabled` is set.

    Inductor's global config would not do: it is kept for each thread, and whoever sets a pass
    there or in `options` replaces ours.
    """

    def handle(inputs: Sequence[Any], given: Options, stock: Compile) -> Any:
        return compile_fused(inputs, given, stock) if config.enabled else stock(given)

    inductor.intercept(handle)
