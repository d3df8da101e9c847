"""The axes of a batch of pictures or clips."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch.fx import Node

from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.unproved import Limit
from fx_fusion.patterns.algebra.views import Recipe, View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import Size, product


@dataclass(frozen=True)
class Grid:
    """In the graph its order is images, channels, frames, height and width. A picture is one frame.

    The channels are two axes, so that an operand can have one value for each of `groups`.
    """

    shape: tuple[Size, ...]
    groups: int = 1

    @staticmethod
    def of(node: Node) -> Grid:
        images, channels, *area = nodes.shape(node)
        if not isinstance(channels, int):
            raise Limit("its channels are symbolic, and a kernel is built for one width")
        return Grid((images, channels, *[1] * (3 - len(area)), *area))

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        images, channels, *area = self.shape
        sizes = images, self.groups, channels // self.groups, *area
        return tuple(Axis(f"d{dim}", size) for dim, size in enumerate(sizes))

    @property
    def index(self) -> Index:
        return Index.over(self.axes)

    @property
    def channel(self) -> Axis:
        """Within its group."""
        return self.axes[2]

    def is_whole(self, element: Element) -> bool:
        return element.index.axes == self.index.axes

    def is_large(self, element: Element) -> bool:
        """Whether it varies by channel, and within a frame."""
        axes = element.index.axes
        return self.channel in axes and not axes.isdisjoint(self.axes[4:])

    def lies_in_order(self, element: Element) -> bool:
        """Whether its node is this very grid, in any shape."""
        return element.index == self.index and nodes.numel(element.node) == product(self.shape)

    def view(self, element: Element, *, whole: bool = False) -> View:
        """With the channels last, as the kernels take it."""
        images, group, channel, *area = self.axes
        parted = views.view(element, (images, *area, group, channel), rank=6 * whole)
        recipe = Recipe(parted.shape)
        if len(parted.shape) > 1:
            recipe.reshape((*parted.shape[:-2], product(parted.shape[-2:])))
        return View(parted.node, (*parted.ops, *recipe.ops), recipe.shape)
