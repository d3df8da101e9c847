"""`fx_fusion.explain`: the real passes on the real graphs, without generating code."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from fx_fusion._compiler.decide import NEEDED_BY_BACKWARD
from fx_fusion._compiler.inplace import calls_in_place
from fx_fusion._compiler.passes import BEFORE_AUTOGRAD, hooks
from fx_fusion._compiler.pipeline import Outcome
from fx_fusion._compiler.report import (
    Break,
    Report,
    Row,
    break_at,
    module_of,
    parted_rows,
    place_of,
)
from fx_fusion._config import current_settings
from fx_fusion._torch import dry_run, tracing
from fx_fusion._torch.stitching import Stitcher
from fx_fusion._torch.work import Work
from fx_fusion.patterns.graph.nodes import our_calls


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what the backend would do on a GPU with `model(*args, **kwargs)`.

    The model is traced and run once, unfused, on whichever device it is on; the meta device will
    do. Print the report for a table, or use its `compiled_share`, `counts`, `sites`, `breaks`,
    `parted` and `to_json()`.
    """
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    root = getattr(model, "__self__", model)
    named = root.named_modules() if isinstance(root, nn.Module) else ()
    paths = {id(module): path for path, module in named}
    rows: list[Row] = []
    breaks: list[Break] = []
    stitcher, work = Stitcher(), Work()

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        found = _rows(copy.deepcopy(module), inputs)

        def run(*values: Any) -> Any:
            # After a graph break, one graph serves all the blocks, and counts once for each.
            path = _running_module(paths)
            rows.extend(row.within(path) for row in found)
            if not breaks:
                return module(*values)
            return stitcher.run(module, values, lambda node: module_of(node, within=path))

        return work.graph(run)

    def note(_: Any, *found: str) -> None:
        breaks.append(break_at(*found))

    with tracing.noting_breaks(note), tracing.noting_recompiles(note), work:
        dry_run.run_once(backend, _call, model, args, kwargs)
    parted, share = (
        _parted(stitcher, rows) if breaks else [],
        work.share_of(work.inside + work.outside),
    )
    return Report(tuple(rows), tuple(dict.fromkeys(breaks)), tuple(parted), share)


def _parted(stitcher: Stitcher, rows: Sequence[Row]) -> list[Row]:
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph sets it, and may fail
            return parted_rows(_rows(*stitcher.finish()), rows)
    except Exception as error:  # the graphs may depend on state that is set between them
        cause = str(error).strip().partition("\n")[0]
        message = f"fx_fusion.explain cannot tell which sites the graph breaks part: {cause}"
        warnings.warn(message, stacklevel=3)
        return []


def _call(model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _running_module(paths: Mapping[int, str]) -> str:
    """The path of the innermost module whose method is on the stack."""
    frame = inspect.currentframe()
    while frame and id(frame.f_locals.get("self")) not in paths:
        frame = frame.f_back
    return paths[id(frame.f_locals["self"])] if frame else ""


def _rows(module: GraphModule, inputs: Sequence[Any]) -> list[Row]:
    settings = replace(current_settings(), devices=None, strict=False)
    early, forward, backward = list[Outcome](), list[Outcome](), list[Outcome]()
    finals: list[list[Graph]] = []  # the forward graph and its subgraphs, then the backward's
    in_place: set[Node] = set()

    def note_final(final: GraphModule) -> None:
        finals.append([each.graph for each in final.modules() if isinstance(each, GraphModule)])
        in_place.update(*map(calls_in_place, finals[-1]))

    def rows(outcomes: Iterable[Outcome]) -> list[Row]:
        return [replace(each.row, in_place=each.call in in_place) for each in outcomes]

    options = hooks(settings, {}, lambda found: (backward if finals else forward).extend(found))
    options[BEFORE_AUTOGRAD] = replace(options[BEFORE_AUTOGRAD], listener=early.extend)
    dry_run.run_passes_only(module, inputs, options, note_final, with_backward=settings.training)

    fused = rows(_in_forward(finals[0] if finals else [], [each for each in early if each.call]))
    reasons = {each.row.identity: each.row.reason for each in early if not each.call}
    later = [
        row.declined(reasons.get(row.identity) or row.reason)
        if row.reason == NEEDED_BY_BACKWARD
        else row
        for row in rows(forward)
    ]
    mirrored = [replace(row, in_place=False, bytes_saved=0) for row in reversed(fused)]
    return fused + later + [replace(row, direction="backward") for row in mirrored + rows(backward)]


def _in_forward(graphs: Sequence[Graph], early: Sequence[Outcome]) -> list[Outcome]:
    """With the calls that AOTAutograd has made of those in Dynamo's graph."""

    def key(call: Any) -> tuple[str, Any]:
        return place_of(call), call.args[-1]

    ours = (node for graph in graphs for node in our_calls(graph))
    calls = {key(node): node for node in ours if isinstance(node.args[-1], str)}
    return [replace(each, call=calls.get(key(each.call))) for each in early]
