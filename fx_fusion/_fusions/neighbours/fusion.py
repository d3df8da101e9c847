"""A kernel's call is made again, with its neighbours in its ends."""

from fx_fusion._fusions.fusion import Phase, register
from fx_fusion._fusions.kernel import EndsFusion
from fx_fusion.patterns.neighbours.finder import find_sinks, find_sources, find_totals


@register(Phase.SOURCES, "training")
class SourcesFusion(EndsFusion):
    find = staticmethod(find_sources)


@register(Phase.SINKS, "training")
class SinksFusion(EndsFusion):
    find = staticmethod(find_sinks)


@register(Phase.TOTALS, "training")
class TotalsFusion(EndsFusion):
    find = staticmethod(find_totals)
