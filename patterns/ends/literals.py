"""Tensors that hold one number, which was written in the program."""

import operator
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._torch.graphs import argument, on_real_tensors
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op


def literal(node: Node) -> Any:
    """Its number, as its dtype holds it, or None."""
    if op(node) in (aten.full, aten.scalar_tensor):
        number = argument(node, "fill_value" if op(node) is aten.full else "s")
        if not isinstance(number, int | float) or nodes.value(node).is_complex():
            return None
        return rounded(number, nodes.dtype(node))
    # Another attribute may be a buffer, which can change.
    if op(node) is aten.lift_fresh_copy and nodes.numel(node) == 1:
        (held,) = node.all_input_nodes
        if held.op == "get_attr":
            tensor = operator.attrgetter(str(held.target))(node.graph.owning_module)
            with on_real_tensors():
                return tensor.item() if type(tensor) is torch.Tensor else None
    return None


def rounded(number: float, dtype: torch.dtype) -> Any:
    with on_real_tensors():
        wide = torch.float64 if isinstance(number, float) else torch.int64
        return torch.tensor(number, dtype=wide, device="cpu").to(dtype).item()
