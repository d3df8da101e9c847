"""What the compiler asks of a fusion."""

import abc
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch.fx import Graph, Node

from fx_fusion._fusions.builder import Builder
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

F = TypeVar("F")


@dataclass(frozen=True)
class Context:
    """What other sites do around one that is being decided."""

    stored: Container[Node]  # the results of all sites
    cores: Container[Node]  # of all sites
    absorbed: Container[Node]  # the cores of the sites that earlier fusions have kept


class Fusion(abc.ABC, Generic[F]):
    """`F` is the form of its sites, with a `View` for each tensor."""

    flag: ClassVar[str]  # its name in `fx_fusion.config`
    twins: ClassVar[Mapping[Any, Any]] = {}  # its part of the in-place map
    counted: ClassVar[tuple[str, ...]] = ()  # the kinds that a report's `counts` always has
    goes_first: ClassVar[bool] = False  # whether it rewrites the graph before the others look
    is_differentiable: ClassVar[bool] = False  # whether it is made in training graphs too

    @abc.abstractmethod
    def find(self, scan: Scan) -> Iterable[Site[F] | Declined]:
        """Changes no node, and adds no guard."""

    @abc.abstractmethod
    def emit(self, sites: Sequence[Site[F]], build: Builder) -> list[Node]:
        """Builds one launch, and returns the results of each of its sites in turn."""

    def offer(self, scan: Scan) -> None:
        """Puts in `scan` what the other fusions may take on. Not called if the flag is off."""

    def refine(self, graph: Graph) -> None:
        """Does what can be done in one half of a training graph only once autograd has run."""

    def why_not(self, site: Site[F]) -> str | None:
        """Why its op cannot compute the site."""
        return None

    def why_slower(self, site: Site[F], context: Context) -> str | None:
        """Why Inductor does better. An op is opaque, so a neighbour may get a pass of its own."""
        return None

    def widths(self, site: Site[F]) -> Iterable[Size]:
        """The symbols that must be pinned to numbers if the site is fused."""
        return ()

    def shares_launch(self, site: Site[F], earlier: Sequence[Site[F]]) -> bool:
        return False

    def excuses(self, reason: str) -> bool:
        """Whether `config.strict` lets a site be declined for this reason."""
        return False
