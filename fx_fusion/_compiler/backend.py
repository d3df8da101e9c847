"""The entry point behind `torch.compile(model, backend="fx_fusion")`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fx_fusion._compiler import inductor, passes, policy
from fx_fusion._config import config, current_settings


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
        **naming: str,
    ) -> Any:
        given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        return inductor.compile_graph(module, inputs, mode, _with_passes(inputs, given), **naming)

    def reset(self) -> None:
        if torch.cuda.is_initialized():
            inductor.reset_cuda_graphs()


@functools.cache
def join_plain_compile() -> None:
    """From now on, `backend="inductor"` gets our passes whenever `config.enabled` is set.

    Inductor's global config would not do: it is kept for each thread, and whoever sets a pass
    there or in `options` replaces ours.
    """
    inductor.amend_options(
        lambda inputs, given: _with_passes(inputs, given) if config.enabled else given
    )


def _with_passes(inputs: Sequence[Any], given: dict[str, Any]) -> dict[str, Any]:
    settings = current_settings()
    # The passes warn too, but do not run on a cache hit.
    policy.warn_if_unable([each for each in inputs if isinstance(each, torch.Tensor)], settings)
    return given | passes.hooks(settings, given)


backend = Backend()
