"""The entry point behind `torch.compile(model, backend="fx_fusion")`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fx_fusion._compiler import inductor, passes, policy
from fx_fusion._config import current_settings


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
        name: str | None = None,
    ) -> Any:
        given = {key.replace("-", "_"): value for key, value in (options or {}).items()}
        settings = current_settings()
        # The passes warn too, but do not run on a cache hit.
        policy.warn_if_unable([each for each in inputs if isinstance(each, torch.Tensor)], settings)
        hooks = passes.hooks(settings, given)
        return inductor.compile_graph(module, inputs, mode, given | hooks)

    def reset(self) -> None:
        if torch.cuda.is_initialized():
            inductor.reset_cuda_graphs()


backend = Backend()
