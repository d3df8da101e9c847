"""The entry point behind `torch.compile(model, backend="fx_fusion")`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fx_fusion._compiler import passes
from fx_fusion._compiler.compilation import compile_fused
from fx_fusion._config import current_settings
from fx_fusion._inductor import wrappers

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
        config_patches: Options = None,
        **naming: Any,
    ) -> Any:
        given = wrappers.checked_options(mode, options) | dict(config_patches or {})
        return wrappers.for_saving(compile_fused(module, inputs, given, **naming))

    def get_compiler_config(
        self, *, mode: str | None = None, options: Options = None, **_: Any
    ) -> dict[str, Any]:
        given = wrappers.checked_options(mode, options)
        return wrappers.config_with(given | passes.hooks(current_settings(), given))

    def reset(self) -> None:
        if torch.cuda.is_initialized():
            wrappers.reset_cuda_graphs()

    def __reduce__(self) -> str:
        """A copy is this very object, so that copies of a compiled module share its code."""
        return "backend"


backend = Backend()
wrappers.pass_all_on_to(backend)
