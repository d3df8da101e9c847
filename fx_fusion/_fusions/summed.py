"""A gradient that a backward graph both stores and sums over its tokens."""

import operator

from torch.fx import Node

from fx_fusion._forms import ACTIVATION_DTYPES, Runs, SumRuns, codec
from fx_fusion._fusions.builder import Builder
from fx_fusion._library.backward.sum_runs import functional as sum_runs
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, product


def sum_of_rows(x: Node, token_dim: int) -> Node | None:
    """The node that sums `x` over its tokens, and over all dimensions in front of them."""
    columns = product(nodes.shape(x)[token_dim + 1 :])
    for reader in nodes.consumers(x, lambda node: op(node) in nodes.RESHAPES):
        is_sum = reader.target is aten.sum.dim_IntList and nodes.dtype(reader) in ACTIVATION_DTYPES
        if is_sum and _columns_left_by(reader) == columns:
            return reader
    return None


def pays(result: Node, *inputs: Node) -> bool:
    """Whether all of these tensors are in memory anyway."""
    readers = nodes.consumers(result, lambda node: op(node) in (*nodes.RESHAPES, aten.permute))
    return any(op(each) is aten.mm for each in readers) and all(map(_is_stored, inputs))


def runs_of(total: Node, sums: Node, build: Builder) -> Runs[Node]:
    """A kernel's partial sums, as those of the `total` that `sum_of_rows` has found."""
    rows = build.call(aten.reshape.default, sums, (1, -1, nodes.numel(total)))
    return Runs(rows, nodes.dtype(total))


def replace_by_sum(total: Node, runs: Runs[Node], build: Builder) -> None:
    finish = build.call(sum_runs, *codec.arguments(SumRuns((runs,))))
    replace_by_result(total, finish, 0, build)


def replace_by_result(total: Node, finish: Node, number: int, build: Builder) -> None:
    result = build.call(operator.getitem, finish, number)
    build.replace(total, build.call(aten.reshape.default, result, nodes.shape(total)))


def _columns_left_by(total: Node) -> Size | None:
    """None unless it sums the first dimensions."""
    shape = nodes.shape(argument(total, "self"))
    dims = sorted(dim % len(shape) for dim in argument(total, "dim") or ()) if shape else []
    return product(shape[len(dims) :]) if dims and dims == list(range(len(dims))) else None


def _is_stored(x: Node) -> bool:
    *_, source = nodes.origins(x, {*nodes.RESHAPES, aten.slice, operator.getitem})
    is_made = nodes.namespace(source) == "fx_fusion" or op(source) in (aten.mm, aten.addmm)
    return (is_made or source.op == "placeholder") and nodes.strides(x)[-1] == 1
