"""Tunes the sums over runs, once the fusions have given each backward op all of its work."""

import math
from dataclasses import replace

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from fx_fusion._forms import ACTIVATION_DTYPES, SumRuns, gradients_of, map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.calls import backward_calls, form_of, number_of, result_of, set_form
from fx_fusion._library.backward.runs import fitted_length
from fx_fusion._library.backward.sum_runs import functional as sum_runs
from fx_fusion._library.family import Op
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims


def fit_runs(graph: Graph) -> None:
    """How many runs fit in a GPU depends on the registers of the finished kernel."""
    build = Builder(graph)
    for call, op in backward_calls(graph):
        _fit(call, op, build)


def round_totals(graph: Graph) -> None:
    """A total that is only cast and returned would get a launch of its own."""
    build = Builder(graph)
    for call in graph.find_nodes(op="call_function", target=sum_runs):
        for number, piece in enumerate(form_of(call).pieces):
            total = result_of(call, number)
            cast = total and nodes.sole_reader(_last_reshape(total))
            if cast and piece.dtype == torch.float32 and _is_returned_cast(cast):
                pieces = list(form_of(call).pieces)
                pieces[number] = replace(piece, dtype=nodes.dtype(cast))
                set_form(call, SumRuns(tuple(pieces)))
                build.anchor = build.origin = cast
                build.replace(cast, cast.all_input_nodes[0])
                graph.erase_node(cast)


def _fit(call: Node, op: Op, build: Builder) -> None:
    form = form_of(call)
    numbers = {each.sums for each in gradients_of(form)}
    sums = [each for each in call.users if number_of(each) in numbers]
    if not sums or has_free_symbols([nodes.value(x) for x in call.all_input_nodes]):
        return
    if all(_is_only_totalled(each, op.family.join_dim) for each in sums):
        for each in sums:
            _total_any_number_of_runs(each, build)
        length = fitted_length(op, map_tensors(form, lambda x, _: nodes.value(x)))
        set_form(call, replace(form, run=length))


def _last_reshape(node: Node) -> Node:
    while len(node.users) == 1 and nodes.op(user := next(iter(node.users))) in nodes.RESHAPES:
        node = user
    return node


def _is_only_totalled(sums: Node, run_dim: int) -> bool:
    """Over its runs, and perhaps over all dimensions in front of them."""
    rows, shape = _last_reshape(sums), nodes.shape(sums)
    if {user.target for user in rows.users} != {sum_runs}:
        return False
    groups, _, columns = nodes.shape(rows)
    return groups in (1, math.prod(shape[:run_dim])) and columns == math.prod(shape[run_dim + 1 :])


def _total_any_number_of_runs(sums: Node, build: Builder) -> None:
    rows = _last_reshape(sums)
    groups, _, columns = nodes.shape(rows)
    finishes = list(rows.users)
    build.anchor = build.origin = min(finishes)
    flexible = build.call(aten.reshape.default, sums, (groups, -1, columns))
    for call in finishes:
        set_form(call, map_tensors(form_of(call), lambda x, _: flexible if x is rows else x))
    nodes.erase_unused([rows])


def _is_returned_cast(node: Node) -> bool:
    if node.target is not prims.convert_element_type.default:
        return False
    is_returned = all(user.op == "output" for user in _last_reshape(node).users)
    return is_returned and nodes.dtype(node) in ACTIVATION_DTYPES
