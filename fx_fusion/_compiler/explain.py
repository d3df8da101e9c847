"""`fx_fusion.explain`: the real passes on the real graphs, without generating code."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fx_fusion._compiler.passes import hooks
from fx_fusion._compiler.pipeline import Outcome
from fx_fusion._compiler.report import Report, Row
from fx_fusion._config import current_settings
from fx_fusion._inductor import dry_run


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what the backend would do on a GPU with `model(*args, **kwargs)`.

    The model is traced and run once, unfused, on whichever device it is on; the meta device will
    do. Print the report for a table, or use its `counts`, `sites` and `to_json()`.
    """
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    root = getattr(model, "__self__", model)
    named = root.named_modules() if isinstance(root, nn.Module) else ()
    paths = {id(module): path for path, module in named}
    rows: list[Row] = []

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        found = _rows(copy.deepcopy(module), inputs)

        def run(*values: Any) -> Any:
            # After a graph break, one graph serves all the blocks, and counts once for each.
            path = _running_module(paths)
            rows.extend(row.within(path) for row in found)
            return module(*values)

        return run

    dry_run.run_once(backend, _call, model, args, kwargs)
    return Report(tuple(rows))


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _running_module(paths: Mapping[int, str]) -> str:
    """The path of the innermost module whose method is on the stack."""
    frame = inspect.currentframe()
    while frame and id(frame.f_locals.get("self")) not in paths:
        frame = frame.f_back
    return paths[id(frame.f_locals["self"])] if frame else ""


def _rows(module: GraphModule, inputs: Sequence[Any]) -> list[Row]:
    outcomes: list[Outcome] = []
    settings = replace(current_settings(), devices=None, strict=False)
    dry_run.run_passes_only(module, inputs, hooks(settings, {}, outcomes.extend))
    return [each.row for each in outcomes]
