"""Cures a fault in the backward of torch's cuDNN attention.

It keeps its plan by the layouts of Q, K and V alone, and so reads each later result and gradient
with the strides of the first. So each result gets Q's order, and each gradient the usual one.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._fusions.builder import Builder
from fx_fusion._inductor import lowering
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import as_size

_IS_FAULTY = torch.__version__ < "2.16"
_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_GRADIENT, _Q, _RESULT, _DROPOUT = 0, 1, 4, 13  # among its arguments
_HEADS_WITHIN_TOKENS = 3, 1, 2, 0  # as the output projection's backward writes it
_ALIGNED_COLUMNS = 8  # cuBLAS is slow on a slice of the weight that starts anywhere else


def give_one_layout(graph: Graph) -> None:
    for call in _calls(graph):
        lowering.lower_with(call, _lower)


def split_matmuls(graph: Graph) -> None:
    """A gradient that is some columns of a matmul would be copied, so they get a matmul each.

    Before                              After
        whole = g @ weight                  attention = g @ weight[:, :n]
        attention = whole[..., :n]          mlp = g @ weight[:, n:]
        mlp = whole[..., n:]
    """
    build = Builder(graph)
    for call in _calls(graph):
        *_, part = nodes.origins(call.all_input_nodes[0], {*nodes.RESHAPES, aten.permute})
        if op(part) is not aten.slice:
            continue
        *_, matmul = nodes.origins(part.all_input_nodes[0], nodes.RESHAPES)
        parts = nodes.consumers(matmul, lambda node: op(node) in nodes.RESHAPES)
        if matmul.target is aten.mm.default and _are_its_columns(parts, matmul):
            for each in parts:
                _by_itself(each, matmul, build)
            nodes.erase_unused(parts)


def _calls(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=_BACKWARD) if _IS_FAULTY else []


def _lower(node: Node, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = list(args)
    given[_GRADIENT] = lowering.with_no_gaps(args[_GRADIENT], _HEADS_WITHIN_TOKENS)
    given[_RESULT] = lowering.with_no_gaps(args[_RESULT], lowering.order_of(args[_Q]))
    given[_DROPOUT] = _with_other_bits(args[_DROPOUT])
    return stock(*given, **kwargs)


def _with_other_bits(dropout: float) -> float:
    """Its bits are part of a plan's key, so we share none with code that has another layout."""
    (bits,) = struct.unpack("I", struct.pack("f", dropout))
    return struct.unpack("f", struct.pack("I", bits + 1))[0] if dropout else -0.0


def _are_its_columns(parts: list[Node], matmul: Node) -> bool:
    """Whether the parts are slices of whole vectors, which are no more work than the matmul."""
    width = nodes.shape(matmul)[1]
    if not all(
        op(x) is aten.slice and nodes.shape(x.all_input_nodes[0])[-1] == width for x in parts
    ):
        return False
    widths = [nodes.shape(x)[-1] for x in parts]
    edges = [*widths, *map(_start, parts)]
    is_aligned = all(isinstance(x, int) and x >= 0 and x % _ALIGNED_COLUMNS == 0 for x in edges)
    is_dense = all(argument(x, "step") == 1 for x in parts)
    return is_aligned and is_dense and len(parts) > 1 and sum(widths) == width and all(widths)


def _start(part: Node) -> Any:
    return as_size(argument(part, "start") or 0)


def _by_itself(part: Node, matmul: Node, build: Builder) -> None:
    x, weight = matmul.args
    build.anchor, build.origin = part, matmul
    columns = _start(part), _start(part) + nodes.shape(part)[-1]
    product = build.call(aten.mm.default, x, build.call(aten.slice.Tensor, weight, 1, *columns))
    build.replace(part, build.call(aten.reshape.default, product, nodes.shape(part)))
