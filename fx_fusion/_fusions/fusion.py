"""What the compiler asks of a fusion."""

import abc
import enum
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch.fx import Node

from fx_fusion._fusions.builder import Builder
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site

F = TypeVar("F")
C = TypeVar("C", bound="type[Fusion[Any]]")


class Phase(enum.IntEnum):
    """When a fusion looks at a graph.

    Each phase before `HEADS` rewrites the graph for the next. From there on, they all read one
    graph, and each sees what those before it have taken.
    """

    COLLECTIVES = enum.auto()
    SOURCES = enum.auto()  # this and the next three only in the halves of a training graph
    GRADIENTS = enum.auto()
    SINKS = enum.auto()
    TOTALS = enum.auto()
    LAYERS = enum.auto()
    TAPS = enum.auto()  # this and the next four rewrite a convolution, one after the other
    PADDING = enum.auto()
    UPSAMPLES = enum.auto()
    WIDTHS = enum.auto()
    LAYOUTS = enum.auto()
    MOMENTS = enum.auto()
    WINDOWS = enum.auto()
    PRODUCTS = enum.auto()
    HEADS = enum.auto()
    ROWS = enum.auto()
    ACTIVATIONS = enum.auto()
    JOINS = enum.auto()
    EPILOGUES = enum.auto()

    @property
    def follows_autograd(self) -> bool:
        return Phase.SOURCES <= self <= Phase.TOTALS


@dataclass(frozen=True)
class Context:
    """What other sites do around one that is being decided."""

    stored: Container[Node]  # the results of all sites
    cores: Container[Node]  # of all sites
    absorbed: Container[Node]  # the cores of the sites that earlier fusions have kept


class Fusion(abc.ABC, Generic[F]):
    """`F` is the form of its sites, with a `View` for each tensor."""

    phase: ClassVar[Phase]
    flag: ClassVar[str]  # its name in `fx_fusion.config`
    is_on_by_default: ClassVar[bool] = True
    is_differentiable: ClassVar[bool] = False  # whether it is made before autograd runs, too
    counted: ClassVar[tuple[str, ...]] = ()  # the kinds that a report's `counts` always has

    @abc.abstractmethod
    def find(self, scan: Scan) -> Iterable[Site[F] | Declined]:
        """Changes no node, and adds no guard."""

    @abc.abstractmethod
    def emit(self, sites: Sequence[Site[F]], build: Builder) -> list[Node]:
        """Builds one launch, and returns the results of each of its sites in turn."""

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
        return self.phase < Phase.HEADS


FUSIONS: list[Fusion[Any]] = []  # by phase


def register(phase: Phase, flag: str) -> Callable[[C], C]:
    def add(kind: C) -> C:
        kind.phase, kind.flag = phase, flag
        FUSIONS.append(kind())
        FUSIONS.sort(key=lambda each: (each.phase, type(each).__name__))
        return kind

    return add
