"""The layouts that torch's cuDNN attention needs."""

import struct
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._torch import lowering

_IS_FAULTY = torch.__version__ < "2.16"
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
_GRADIENT, _Q, _RESULT, _DROPOUT = 0, 1, 4, 13  # among its arguments
_HEADS_WITHIN_TOKENS = 3, 1, 2, 0  # as the output projection's backward writes it


def lower_as_attention(call: Node) -> None:
    """For an op of ours that passes its first three arguments on as Q, K and V."""
    lowering.lower_with(call, _lower_with_stock_layouts)


def _lower_with_stock_layouts(node: Node, stock: Callable[..., Any], *args: Any) -> Any:
    from torch._inductor.lowering import sdpa_constraint

    return lowering.lower_call(node, stock, *sdpa_constraint(node, *args)[0])


def give_one_layout(graph: Graph) -> None:
    """Cures a fault in the backward. It keeps its plan by the layouts of Q, K and V alone, and so
    reads each later result and gradient with the strides of the first."""
    for call in calls_that_need_one_layout(graph):
        lowering.lower_with(call, _lower)


def calls_that_need_one_layout(graph: Graph) -> list[Node]:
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
