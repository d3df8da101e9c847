"""What the finders of one graph share."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.fx import Graph, Node

from fx_fusion.patterns.sites.drains import Drain

R = TypeVar("R")


class Scan:
    """A finder adds to `claimed` what those after it are to leave alone.

    `drains` has, by the node that it would follow, what a finder may take on as its site's sink.
    `for_training` asks for sites that have a backward kernel, and for those of a backward graph.
    """

    def __init__(self, graph: Graph, *, for_training: bool = False) -> None:
        self.graph, self.for_training = graph, for_training
        self.claimed: set[Node] = set()
        self.drains: dict[Node, Drain] = {}
        self._analyses: dict[Any, Any] = {}

    def once(self, analyse: Callable[[Graph], R]) -> R:
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.graph)
        return self._analyses[analyse]
