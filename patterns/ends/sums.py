"""A gradient that a backward graph both stores and sums over its tokens."""

import operator

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, product


def sum_of_rows(x: Node, token_dim: int) -> Node | None:
    """The node that sums `x` over its tokens, and over all dimensions in front of them."""
    if may_be_empty(x):
        return None
    columns = product(nodes.shape(x)[token_dim + 1 :])
    for reader in nodes.consumers(x, lambda node: op(node) in nodes.RESHAPES):
        is_sum = reader.target is aten.sum.dim_IntList and nodes.dtype(reader) in ACTIVATION_DTYPES
        if is_sum and _columns_left_by(reader) == columns:
            return reader
    return None


def may_be_empty(x: Node) -> bool:
    """Then a kernel would have no run to sum."""
    return 0 in nodes.shape(x) or bool(free_unbacked_symbols(nodes.value(x)))


def are_stored_anyway(result: Node, *inputs: Node) -> bool:
    """If so, a kernel from the inputs to the result costs no pass."""
    readers = nodes.consumers(result, lambda node: op(node) in (*nodes.RESHAPES, aten.permute))
    return any(op(each) is aten.mm for each in readers) and all(map(_is_stored, inputs))


def _columns_left_by(total: Node) -> Size | None:
    """None unless it sums the first dimensions."""
    shape = nodes.shape(argument(total, "self"))
    dims = sorted(dim % len(shape) for dim in argument(total, "dim") or ()) if shape else []
    return product(shape[len(dims) :]) if dims and dims == list(range(len(dims))) else None


def _is_stored(x: Node) -> bool:
    *_, source = nodes.origins(x, {*nodes.RESHAPES, aten.slice, operator.getitem})
    is_made = nodes.namespace(source) == "fx_fusion" or op(source) in (aten.mm, aten.addmm)
    return (is_made or source.op == "placeholder") and nodes.strides(x)[-1] == 1
