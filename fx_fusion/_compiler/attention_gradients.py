"""Keeps a fused result from showing a fault in torch's cuDNN attention.

torch 2.11 keeps the plan of its backward by the layouts of Q, K and V alone, and so reads each
gradient with the strides of the first one. Where Inductor computes a gradient elementwise, it
stores a slice of it apart, with no gaps. The same slice of one of our results would have gaps.
"""

import operator

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fusion._fusions.builder import Builder
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten

_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_VIEWS = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, operator.getitem}


def close_gaps(graph: Graph) -> None:
    """Runs behind Inductor's passes, which would drop the copy."""
    build = Builder(graph)
    for call in graph.find_nodes(op="call_function", target=_BACKWARD):
        gradient = call.all_input_nodes[0]
        *_, source = nodes.origins(gradient, _VIEWS)
        if _replaces_elementwise(source) and not _has_no_gaps(nodes.value(gradient)):
            build.anchor = build.origin = call
            call.update_arg(0, build.call(aten.clone.default, gradient))


def _replaces_elementwise(node: Node) -> bool:
    """A slice of one matmul has gaps under stock Inductor too."""
    return nodes.namespace(node) == "fx_fusion" and not nodes.is_adapter(node)


def _has_no_gaps(x: Tensor) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return statically_known_true(last + 1 == x.numel())
