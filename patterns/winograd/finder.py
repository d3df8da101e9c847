"""The convolutions with so many channels that fewer products can pay for more traffic.

Only those that follow one of our kernels are taken. There the channels are last, and the input has
been rounded, beside which the roundings in fp16 count for little.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from fx_fusion._forms.form import Form
from fx_fusion._torch.graphs import Stage, argument, example_size
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.convolutions.convolution import Convolution
from fx_fusion.patterns.convolutions.layers import is_dense
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject

# In a plane's matmul, for each value that it reads or writes. With fewer, none is timed.
FEWEST_PRODUCTS = 256


@dataclass(frozen=True)
class Wide(Form, stored=False):
    """`room` is what Inductor holds at its largest convolution, less what we may hold at this one.

    It is in sizes of `x`, and can be negative.
    """

    x: View
    weight: View
    padding: tuple[int, ...]
    room: float


def find_wide(scan: Scan) -> Iterator[Site[Wide] | Declined]:
    layers = scan.graph.find_nodes(op="call_function", target=aten.convolution.default)
    fused = _behind_kernels(scan.graph) if layers and scan.stage is Stage.INFERENCE else set()
    wide = [layer for layer in layers if argument(layer, "input") in fused and _is_wide(layer)]
    # In three dimensions, cuDNN holds a transposed copy of either tensor for Inductor.
    peak = max((_held(x) * (nodes.value(x).dim() - 3) for x in layers if wide), default=0)
    for layer in wide:
        old = Convolution.of(layer)
        # An earlier window may live on, until the frames for the next call are copied from it.
        earlier = max((_bytes(argument(x, "input")) for x in layers if x < layer), default=0)
        room = (peak - _held(layer) - earlier) / max(1, _bytes(old.x.node))
        form = Wide(old.x, old.weight, old.padding, room)
        site = Site(
            form, (Output(layer, 0, is_copied=True),), (Subject.of("conv_winograd", layer),)
        )
        yield site.unless(_why_not(old, nodes.dtype(layer)))


def _behind_kernels(graph: Graph) -> set[Node]:
    kernels = (node for node in graph.nodes if nodes.namespace(node) == "fx_fusion")
    return set(nodes.ancestors(kernels, lambda node: node.users))


def _is_wide(layer: Node) -> bool:
    taps = nodes.shape(argument(layer, "weight"))
    if taps[2:][-2:] != (3, 3) or not all(isinstance(size, int) for size in taps):
        return False
    return is_dense(layer) and math.prod(taps[:-2]) >= FEWEST_PRODUCTS * sum(taps[:2])


def _why_not(old: Convolution, dtype: torch.dtype) -> str | None:
    if dtype != torch.bfloat16:
        return f"it is in {dtype}, and products in float16 would be less accurate"
    if old.transposed or {*old.stride, *old.dilation} != {1}:
        return "it is transposed, strided or dilated"
    if any(zeros >= taps for zeros, taps in zip(old.padding, old.weight.shape[2:], strict=True)):
        return "its padding is wider than its filter reaches"
    return "it still has its bias, which conv_layout takes out" if old.bias else None


def _held(layer: Node) -> int:
    return _bytes(argument(layer, "input")) + _bytes(layer)


def _bytes(x: Node) -> int:
    return example_size(nodes.numel(x)) * nodes.dtype(x).itemsize
