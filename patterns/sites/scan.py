"""What the finders of one graph share."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.fx import Graph, Node

R = TypeVar("R")


class Scan:
    """A finder adds to `claimed` what those after it are to leave alone."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.claimed: set[Node] = set()
        self._analyses: dict[Any, Any] = {}

    def once(self, analyse: Callable[[Graph], R]) -> R:
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.graph)
        return self._analyses[analyse]
