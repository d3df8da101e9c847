"""Which convolutions are worked on, and the norms that they read."""

from typing import Any

from torch.fx import Graph, Node

from fx_fusion._torch.graphs import Stage, argument
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.sites.scan import Scan

GATHERS = {aten._unsafe_index, aten.index}
_ROOTS = {aten.sqrt, aten.rsqrt, aten.pow, aten.clamp_min}
_SUMS = {aten.sum, aten.mean, aten.var, aten.var_mean}


def convolutions(scan: Scan) -> list[Node]:
    """Those of a graph without gradients, if one with several taps reads a norm.

    That leaves alone a patch embedding, a transformer whose linear layers are written as
    convolutions, and a network whose norms are constants.
    """
    return scan.once(between_norms) if scan.stage is Stage.INFERENCE else []


def between_norms(graph: Graph) -> list[Node]:
    found = graph.find_nodes(op="call_function", target=aten.convolution.default)
    layers = list(filter(is_dense, found))
    spatial = (x for x in layers if set(nodes.shape(argument(x, "weight"))[2:]) != {1})
    return layers if any(root_before(argument(each, "input")) for each in spatial) else []


def root_before(x: Node) -> Node | None:
    """The root of a sum that is the last to have scaled `x`."""
    near = nodes.nearby(x, _elementwise_inputs, steps=nodes.HORIZON)
    return max(filter(_is_a_root, near), default=None)


def for_each_dim(layer: Node, name: str) -> tuple[Any, ...]:
    """An argument such as the stride, which may be given once for all dimensions."""
    given = tuple(argument(layer, name))
    return given * (nodes.value(layer).dim() - 2) if len(given) == 1 else given


def filter_symbols(layer: Node) -> set[Size]:
    """Inductor pins these too."""
    shape = nodes.shape(argument(layer, "weight"))
    return {symbol for size in shape if not isinstance(size, int) for symbol in size.free_symbols}


def is_dense(layer: Node) -> bool:
    """Whether it is an ordinary one, in two or three dimensions."""
    x, weight = argument(layer, "input"), argument(layer, "weight")
    if not (nodes.is_real(x) and nodes.is_real(weight)) or argument(layer, "groups") != 1:
        return False
    steps = (argument(layer, name) for name in ("stride", "padding", "dilation", "output_padding"))
    is_fixed = all(isinstance(each, int) for step in steps for each in step)
    is_batched = nodes.value(x).dim() == nodes.value(weight).dim() in (4, 5)
    return is_fixed and is_batched and 0 not in (nodes.numel(x), nodes.numel(layer))


def _elementwise_inputs(node: Node) -> list[Node]:
    if op(node) in (*GATHERS, aten.constant_pad_nd):
        return node.all_input_nodes[:1]
    is_passed = nodes.is_elementwise(node) or op(node) in (*nodes.MOVES, aten.as_strided)
    return node.all_input_nodes if is_passed else []


def _is_a_root(node: Node) -> bool:
    if op(node) not in _ROOTS or not nodes.is_real(node):
        return False
    if op(node) is aten.pow and node.args[1] not in (0.5, -0.5):
        return False

    def alike(each: Node) -> list[Node]:
        is_alike = not nodes.is_tensor(each) or nodes.numel(each) == nodes.numel(node)
        return _elementwise_inputs(each) if is_alike else []

    return any(op(each) in _SUMS for each in nodes.nearby(node, alike, steps=8))
