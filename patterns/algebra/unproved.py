"""How a proof is given up."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TypeVar

from torch.fx import Node

log = logging.getLogger("fx_fusion")
U = TypeVar("U", bound="Unproved")


class Unproved(Exception):
    """An index cannot be followed any further, or a subgraph is not what it was tried for."""

    def kept(self: U) -> U:
        """Without its frames, which would tie all that they hold into cycles for the collector."""
        self.__traceback__ = self.__context__ = None
        return self


class Limit(Unproved):
    """It may be a real site that is beyond the kernels, so the report shows the reason too."""


def give_up(candidate: str, node: Node, obstacle: Unproved) -> None:
    log.debug("%s is no %s: %s", node.name, candidate, obstacle.kept())


@contextlib.contextmanager
def trying(candidate: str, node: Node) -> Iterator[None]:
    try:
        yield
    except Unproved as obstacle:
        give_up(candidate, node, obstacle)
