"""Tunes the sums over runs, once the fusions have given each backward op all of its work."""

from dataclasses import replace

import torch
from torch.fx import Graph, Node

from fx_fusion._forms import ACTIVATION_DTYPES, SumRuns
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.calls import form_of, result_of, set_form
from fx_fusion._library.backward.sum_runs import functional as sum_runs
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import prims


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


def _last_reshape(node: Node) -> Node:
    while len(node.users) == 1 and nodes.op(user := next(iter(node.users))) in nodes.RESHAPES:
        node = user
    return node


def _is_returned_cast(node: Node) -> bool:
    if node.target is not prims.convert_element_type.default:
        return False
    is_returned = all(user.op == "output" for user in _last_reshape(node).users)
    return is_returned and nodes.dtype(node) in ACTIVATION_DTYPES
