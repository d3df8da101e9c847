"""The gradient of a bias in front of a site, which would take a pass of its own.

Before                                              After
    g, sums = backward(...)                             g, sums, more = backward(...)
    weight = sum_runs(sums)                             weight, bias = sum_runs(sums, more)
    bias = g.reshape(-1, columns).sum(0)
"""

import operator
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._forms import Gradient, SumRuns, gradients_of, map_gradients
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.calls import form_of, result_of, set_form
from fx_fusion._fusions.summed import replace_by_result, runs_of, sum_of_rows
from fx_fusion._library.backward.sum_runs import functional as sum_runs
from fx_fusion._library.family import OPS
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op


def absorb_bias_gradients(graph: Graph, backward: Any) -> None:
    """Only into a kernel that has sums already, as only that one takes its tokens in runs."""
    build, token_dim = Builder(graph), OPS[backward.overloadpacket.__name__].family.join_dim
    for call in graph.find_nodes(op="call_function", target=backward):
        readers = nodes.consumers(call, lambda x: x.target is operator.getitem or _is_reshape(x))
        finish = next((each for each in readers if each.target is sum_runs), None)
        if finish is None:
            continue
        for gradient in gradients_of(form_of(call)):
            own = gradient.sums is None and result_of(call, gradient.result)
            if own and (total := sum_of_rows(own, token_dim)) and finish < total:
                _absorb(call, gradient, finish, total, build)


def _is_reshape(node: Node) -> bool:
    return op(node) in nodes.RESHAPES


def _absorb(call: Node, gradient: Gradient, finish: Node, total: Node, build: Builder) -> None:
    summed = replace(gradient, sums=len(nodes.value(call)))
    set_form(call, map_gradients(form_of(call), lambda x: summed if x == gradient else x))

    build.anchor, build.origin = finish, total
    sums = build.call(operator.getitem, call, summed.sums)
    pieces = form_of(finish).pieces
    set_form(finish, SumRuns((*pieces, runs_of(total, sums, build))))

    build.anchor = total
    replace_by_result(total, finish, len(pieces), build)
    nodes.erase_unused([total])
