"""`fx_fusion.explain`: the real passes on the real graphs, without generating code."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fx_fusion._compiler import inductor
from fx_fusion._compiler.fuse import apply
from fx_fusion._compiler.inplace import go_in_place
from fx_fusion._compiler.passes import POST, PRE
from fx_fusion._compiler.report import Report, Row
from fx_fusion._config import current_settings
from fx_fusion.patterns.recognise import recognise


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what the backend would do on a GPU with `model(*args, **kwargs)`.

    The model is traced and run once, unfused, on whichever device it is on; the meta device will
    do. Print the report for a table, or use its `counts`, `sites` and `to_json()`.
    """
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    rows: list[Row] = []

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        found = _rows(copy.deepcopy(module), inputs)

        def run(*values: Any) -> Any:
            rows.extend(found)  # a graph inside a loop counts each time that it runs
            return module(*values)

        return run

    # With a frame of its own, the trace leaves the user's compiled code for `model` alone.
    call = types.FunctionType(_call.__code__.replace(), globals())
    with inductor.throwaway_compilation():
        torch.compile(call, backend=backend)(model, args, kwargs)
    return Report(tuple(rows))


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _rows(module: GraphModule, inputs: Sequence[Any]) -> list[Row]:
    settings = current_settings()
    found: list[tuple[Row, Node | None]] = []
    in_place: set[Node] = set()

    def pre(graph: Graph) -> None:
        found.extend(apply(graph, recognise(graph), settings))

    def post(graph: Graph) -> None:
        in_place.update(go_in_place(graph, settings, any_device=True))

    inductor.run_passes_only(module, inputs, {PRE: pre, POST: post})
    return [replace(row, in_place=call in in_place) for row, call in found]
