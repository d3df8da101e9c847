"""The backward of a GELU behind a bias that is learned.

Inductor makes it one reduction down the columns, which reaches three quarters of the roof.

Before                                  After
    dx = g * slope(x)                       dx, sums = activation_backward(g, x)
    bias = dx.reshape(-1, columns).sum(0)   bias = sum_runs(sums)
"""

import operator

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fx_fusion._forms import (
    ACTIVATION_DTYPES,
    ActivationBackward,
    ColumnsBackward,
    Gradient,
    codec,
)
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.summed import pays, replace_by_sum, runs_of, sum_of_rows
from fx_fusion._library.backward.activation import functional as backward
from fx_fusion._library.backward.runs import length_for
from fx_fusion.patterns.algebra.slopes import SlopeMatch, slope_at
from fx_fusion.patterns.algebra.unproved import trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten

_VECTOR = 8  # narrower accesses would be slower than Inductor's


def fuse_gelu_gradients(graph: Graph) -> None:
    """Only on a device where the graph has a fused site already."""
    ours = [node for node in graph.nodes if nodes.namespace(node) == "fx_fusion"]
    devices = {nodes.value(call.all_input_nodes[0]).device for call in ours}
    build, first_write = Builder(graph), nodes.first_write(graph)
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        *_, result = nodes.origins(argument(total, "self"), nodes.RESHAPES)
        is_bias = _fits(result) and sum_of_rows(result, -2) is total
        if is_bias and nodes.value(result).device in devices and total < first_write:
            with trying("GELU's backward", result):
                match = slope_at(result)
                if pays(result, match.gradient, match.x):
                    _replace(match, result, total, build)


def _fits(result: Node) -> bool:
    if not nodes.is_real(result) or nodes.dtype(result) not in ACTIVATION_DTYPES:
        return False
    shape, value = nodes.shape(result), nodes.value(result)
    if len(shape) not in (2, 3) or 0 in shape or free_unbacked_symbols(value):
        return False
    return isinstance(shape[-1], int) and shape[-1] % _VECTOR == 0 and value.is_contiguous()


def _replace(match: SlopeMatch, result: Node, total: Node, build: Builder) -> None:
    asked = Gradient(0, nodes.dtype(result), sums=1)
    pieces = (ColumnsBackward(match.gradient, asked, match.x, match.function),)

    build.anchor = build.origin = result
    call = build.call(
        backward,
        *codec.arguments(ActivationBackward(pieces, length_for([nodes.value(result)], -2))),
    )
    stored, sums = (build.call(operator.getitem, call, number) for number in (0, 1))
    replace_by_sum(total, runs_of(total, sums, build), build)
    build.replace(result, stored)
    nodes.erase_unused([total, result])
