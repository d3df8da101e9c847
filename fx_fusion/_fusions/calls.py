"""Reads and changes the call of an op that takes a form."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._forms import codec
from fx_fusion._fusions.builder import refresh_views
from fx_fusion._inductor import graphs
from fx_fusion._library.backward.family import BackwardFamily
from fx_fusion._library.family import OPS, Op
from fx_fusion.patterns.graph._torch import argument


def backward_calls(graph: Graph) -> Iterator[tuple[Node, Op]]:
    for name, op in OPS.items():
        if isinstance(op.family, BackwardFamily):
            target = getattr(torch.ops.fx_fusion, name).default
            yield from ((call, op) for call in graph.find_nodes(op="call_function", target=target))


def form_of(call: Node) -> Any:
    inputs, operands, text = (argument(call, name) for name in ("inputs", "operands", "form"))
    return codec.bind(text, [*inputs, *operands])


def set_form(call: Node, form: Any) -> None:
    if form != form_of(call):
        call.args, call.kwargs = codec.arguments(form), {}
        call.meta["val"] = graphs.run_fake(call.target, *call.args)
        call.meta.pop("eager_input_vals", None)
        refresh_views(call)


def result_of(call: Node, number: int | None) -> Node | None:
    """None unless one node stands for it."""
    found = [each for each in call.users if number_of(each) == number]
    return found[0] if len(found) == 1 else None


def number_of(result: Node) -> Any:
    return result.args[1]
