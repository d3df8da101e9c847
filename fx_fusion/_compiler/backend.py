"""The entry point behind `torch.compile(model, backend="fx_fusion")`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fx_fusion._compiler import agreement, inductor, passes, policy
from fx_fusion._config import config, current_settings

Options = dict[str, Any]
Compile = Callable[[Options], Any]


class Backend:
    """Inductor, with our two passes beside any that the user has set."""

    __name__ = "fx_fusion"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        **naming: Any,
    ) -> Any:
        given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        compile_with = functools.partial(inductor.compile_graph, module, inputs, mode, **naming)
        return _compile(module, inputs, given, compile_with)

    def reset(self) -> None:
        if torch.cuda.is_initialized():
            inductor.reset_cuda_graphs()


@functools.cache
def join_plain_compile() -> None:
    """From now on, `backend="inductor"` gets our passes whenever `config.enabled` is set.

    Inductor's global config would not do: it is kept for each thread, and whoever sets a pass
    there or in `options` replaces ours.
    """

    def handle(module: GraphModule, inputs: Sequence[Any], given: Options, stock: Compile) -> Any:
        return _compile(module, inputs, given, stock) if config.enabled else stock(given)

    inductor.intercept(handle)


def _compile(module: GraphModule, inputs: Sequence[Any], given: Options, stock: Compile) -> Any:
    settings = current_settings()
    # The passes warn too, but do not run on a cache hit.
    policy.warn_if_unable([each for each in inputs if isinstance(each, torch.Tensor)], settings)
    return agreement.compile_with_peers(
        module, lambda agreed: stock(given | passes.hooks(settings, given, agreed))
    )


backend = Backend()
