"""A graph to its sites, each kept or declined."""

from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

from torch.fx import Node

from fx_fusion._fusions.fusion import Fusion
from fx_fusion._torch.graphs import example_sizes, pin, pinnable
from fx_fusion.patterns.graph.sizes import Size, assuming
from fx_fusion.patterns.sites.draft import Draft
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site
from fx_fusion.patterns.sites.widths import has_symbolic_widths

S = TypeVar("S", covariant=True)
Finding = tuple[Fusion[Any], S]
Findings = list[Finding[Site[Any] | Declined]]


def find(
    draft: Draft,
    fusions: Sequence[Fusion[Any]],
    off: Container[str],
    decide: Callable[[Draft, Findings], Findings],
) -> Findings:
    """In the order of the graph, which is made ready for the sites that `decide` keeps.

    If it keeps none, the graph has the same nodes and guards as before.
    """

    def scanned() -> Findings:
        scan = Scan(draft.graph, off)
        return [(fusion, each) for fusion in fusions for each in fusion.find(scan)]

    widths = set[Size]()
    if has_symbolic_widths(draft.graph):
        with assuming(example_sizes()):
            candidates = scanned()
        widths = _widths(draft, candidates)
    declined: Findings = []
    while True:
        with assuming(widths):
            found = (candidates := scanned()) and decide(draft, candidates)
        seen = {subject.node for _, each in found for subject in each.subjects}
        found += [(f, d) for f, d in declined if seen.isdisjoint(s.node for s in d.subjects)]
        needed = _widths(draft, found) & widths if widths else widths
        if needed == widths or not kept(found):
            break
        # A proof may have rested on a symbol that will not be pinned after all.
        widths, declined = needed, [each for each in found if isinstance(each[1], Declined)]
    pin(needed)
    draft.adopt([site for _, site in kept(found)])
    return [(fusion, draft.original(each)) for fusion, each in sorted(found, key=_last_node)]


def kept(found: Findings) -> list[Finding[Site[Any]]]:
    return [(fusion, site) for fusion, site in found if isinstance(site, Site)]


def _widths(draft: Draft, found: Findings) -> set[Size]:
    symbols = {symbol for fusion, site in kept(found) for symbol in fusion.widths(site)}
    return pinnable(symbols, draft.graph)


def _last_node(finding: Finding[Site[Any] | Declined]) -> Node:
    _, found = finding
    return max(found.replaced or [found.subjects[0].node])
