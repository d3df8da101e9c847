"""Of a cast down and up again, torch 2.11 leaves a cast that changes nothing."""

import torch
from torch.fx import Node

from fx_fusion.patterns.algebra.trails import same_values
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op, prims

_CAST = prims.convert_element_type


def lost_its_rounding(x: Node, value: Node) -> bool:
    """Whether `x` was `value`, cast up."""
    is_idle = any(map(_is_idle, nodes.origins(x, nodes.SAME_VALUES)))
    return (
        is_idle and op(value) is _CAST and same_values(value.all_input_nodes[0]) is same_values(x)
    )


def dtype_in_eager(value: Node) -> torch.dtype:
    """An op that torch took apart rounds its result to the dtype that it widened its input from."""
    whole = value.meta.get("original_aten")

    def parts(node: Node) -> list[Node]:
        return [x for x in node.all_input_nodes if str(x.meta.get("original_aten")) == str(whole)]

    if whole is None or not all(map(_is_idle, nodes.readers(value))):
        return nodes.dtype(value)
    casts = [each for each in nodes.nearby(value, parts, nodes.HORIZON) if op(each) is _CAST]
    given = {nodes.dtype(each.all_input_nodes[0]) for each in casts}
    return given.pop() if given in ({torch.bfloat16}, {torch.float16}) else nodes.dtype(value)


def _is_idle(node: Node) -> bool:
    return op(node) is _CAST and nodes.dtype(node) == nodes.dtype(node.all_input_nodes[0])
