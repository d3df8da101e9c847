"""A kernel's call is made again, with its neighbours in its ends."""

from collections.abc import Iterable
from typing import Any

from fx_fusion._fusions.fusion import Phase, register
from fx_fusion._fusions.kernel import EndsFusion
from fx_fusion.patterns.neighbours.finder import find_sinks, find_sources, find_totals
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site


@register(Phase.SOURCES, "training")
class SourcesFusion(EndsFusion):
    def find(self, scan: Scan) -> Iterable[Site[Any]]:
        return find_sources(scan)


@register(Phase.SINKS, "training")
class SinksFusion(EndsFusion):
    def find(self, scan: Scan) -> Iterable[Site[Any]]:
        return find_sinks(scan)


@register(Phase.TOTALS, "training")
class TotalsFusion(EndsFusion):
    def find(self, scan: Scan) -> Iterable[Site[Any]]:
        return find_totals(scan)
