"""The entry point behind `torch.compile(model, backend="fx_fusion")`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fx_fusion._compiler import passes
from fx_fusion._compiler.compilation import compile_fused
from fx_fusion._config import config
from fx_fusion._torch import comparisons, wrappers

Options = Mapping[str, Any] | None


class Backend:
    """Inductor, with our passes beside any that the user has set."""

    __name__ = "fx_fusion"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Options = None,
        **naming: Any,
    ) -> Any:
        given = wrappers.checked_options(mode, options)
        return wrappers.for_saving(compile_fused(module, inputs, given, **naming))

    def reset(self) -> None:
        if torch.cuda.is_initialized():
            wrappers.reset_cuda_graphs()

    def __reduce__(self) -> str:
        """A copy is this very object, so that copies of a compiled module share its code."""
        return "backend"


def _has_our_passes(compiler: Any) -> bool:
    if isinstance(compiler, Mapping):
        return config.enabled or passes.are_among(compiler)
    return str(getattr(compiler, "__module__", None)).startswith(__package__)  # `explain` has one


backend = Backend()
comparisons.trace_through(_has_our_passes)
