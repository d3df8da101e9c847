"""What the finders of one graph share."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

from torch.fx import Graph, Node

from fx_fusion._torch.graphs import Stage, stage_of

R = TypeVar("R")


class Scan:
    """A finder adds to `claimed` what those after it are to leave alone.

    `off` has the flags that are turned off.
    """

    def __init__(self, graph: Graph, off: Container[str] = ()) -> None:
        self.graph, self.off, self.stage = graph, off, stage_of(graph)
        self.claimed: set[Node] = set()
        self._analyses: dict[Any, Any] = {}

    @property
    def precedes_autograd(self) -> bool:
        """If so, a site must be one that its backward kernel takes."""
        return self.stage is Stage.PROBE

    @property
    def trains(self) -> bool:
        """Whether this is a half of a training graph, and is to be treated as one."""
        return self.stage in (Stage.FORWARD, Stage.BACKWARD) and "training" not in self.off

    def once(self, analyse: Callable[[Graph], R]) -> R:
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self.graph)
        return self._analyses[analyse]
