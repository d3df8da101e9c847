"""A convolution as a site."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from fx_fusion._forms.form import Form
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.views import Op, View
from fx_fusion.patterns.convolutions.layers import for_each_dim
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.sites.site import Output, Site, Subject


@dataclass(frozen=True)
class Convolution(Form, stored=False):
    """`aten.convolution`, after each pixel of `x` is repeated `repeats` times in each dimension."""

    x: View
    weight: View
    bias: View | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    repeats: tuple[int, ...] = ()

    @staticmethod
    def of(layer: Node) -> Convolution:
        x, weight, bias = (argument(layer, name) for name in ("input", "weight", "bias"))
        return Convolution(
            View.whole(x),
            View.whole(weight),
            bias and View.whole(bias),
            for_each_dim(layer, "stride"),
            for_each_dim(layer, "padding"),
            for_each_dim(layer, "dilation"),
            argument(layer, "transposed"),
            for_each_dim(layer, "output_padding"),
        )

    @property
    def options(self) -> tuple[Any, ...]:
        """The arguments behind the bias."""
        return self.stride, self.padding, self.dilation, self.transposed, self.output_padding, 1

    @property
    def is_by_frame(self) -> bool:
        """Whether it has three dimensions, and does nothing along the first."""
        along = self.weight.shape[2], self.stride[0], self.padding[0], self.output_padding[0]
        return len(self.stride) == 3 and along == (1, 1, 0, 0)

    def site(self, kind: str, layer: Node, core: Iterable[Node] = ()) -> Site[Convolution]:
        outputs = (Output(layer, 0, is_copied=True),)
        return Site(self, outputs, (Subject.of(kind, layer),), frozenset(core))


def before_casts(x: View) -> View:
    """The same values, from the node in front of any copies and casts."""
    node, ops = x.node, x.ops
    while op(node) in (aten.clone, prims.convert_element_type) and nodes.is_real(node.args[0]):
        cast: list[Op] = [(node.target, (nodes.dtype(node),))] * (op(node) is not aten.clone)
        node, ops = node.all_input_nodes[0], (*cast, *ops)
    return View(node, ops, x.shape)
