"""The reasons to decline a site that hold for every fusion."""

from typing import Any

from torch.fx import Graph, Node

from fx_fusion._autograd.placement import Placement
from fx_fusion._autograd.probe import Probe
from fx_fusion._compiler import devices
from fx_fusion._compiler.find import Findings, kept
from fx_fusion._config import Settings
from fx_fusion._fusions.fusion import Context, Fusion
from fx_fusion._torch import inductor, sizes
from fx_fusion._torch.graphs import Stage, stage_of
from fx_fusion.patterns.algebra.unproved import Limit
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.readers import rigid_nodes
from fx_fusion.patterns.sites.draft import Draft
from fx_fusion.patterns.sites.site import Site

NEEDED_BY_BACKWARD = (
    "the backward pass needs a value inside it; run inference under torch.no_grad()"
)
NEEDS_NO_GRADIENT = "it needs no gradient, and is left to the post-grad pass"
_NEEDED_ELSEWHERE = "a value inside it is needed elsewhere"


def decide(settings: Settings, draft: Draft, found: Findings) -> Findings:
    graph, absorbed = draft.graph, set[Node]()
    stored = {node for _, each in found for node in each.replaced}
    cores = {node for _, site in kept(found) for node in site.core}
    context = Context(stored, cores, absorbed)
    rigid, for_all = rigid_nodes(graph), _why_nothing(graph)
    first_write = nodes.first_write(graph)

    def why_not(fusion: Fusion[Any], site: Site[Any]) -> str | None:
        if reason := devices.why_unable(nodes.value(site.replaced[0]).device, settings):
            return reason
        if fusion.flag in settings.off:
            return f"fx_fusion.config.{fusion.flag} is off"
        if for_all:
            return for_all
        if any(each.node in rigid and not each.keeps_strides for each in site.outputs):
            return "its result would have other strides, and a reader may depend on them"
        if not sizes.are_computable(site.view_ops, lambda symbol: symbol.is_integer):
            return "one of its sizes is a function that cannot be written into the graph"
        if first_write < max(site.replaced):
            return "the graph writes to a tensor before the site ends"
        return fusion.why_not(site) or why_slower(fusion, site, context)

    verdicts: Findings = []
    for fusion, each in found:
        verdict = each.unless(why_not(fusion, each)) if isinstance(each, Site) else each
        absorbed.update(verdict.core if isinstance(verdict, Site) else ())
        verdicts.append((fusion, verdict))
    return _without_shared_work(graph, verdicts)


def decide_for_training(
    settings: Settings, probe: Probe, draft: Draft, found: Findings
) -> Findings:
    def why_not(site: Site[Any]) -> str | None:
        if probe.doubt:
            return probe.doubt
        try:
            sources = Placement.of(probe, [site]).sources.values()
        except Limit as limit:
            return str(limit)
        return None if any(each.holder.requires_grad for each in sources) else NEEDS_NO_GRADIENT

    placed = [
        (
            fusion,
            each.unless(why_not(each))
            if fusion.is_differentiable and isinstance(each, Site)
            else each,
        )
        for fusion, each in found
    ]
    return decide(settings, draft, placed)


def why_slower(fusion: Fusion[Any], site: Site[Any], context: Context) -> str | None:
    """The one place to patch for timing or testing what does not pay."""
    return fusion.why_slower(site, context)


def _why_nothing(graph: Graph) -> str | None:
    """Why no part of the graph may be changed."""
    if inductor.config.emulate_precision_casts:
        return "emulate_precision_casts asks for roundings that the kernels skip"
    if inductor.asks_for_eager_numerics():
        return "Inductor's numerics setting asks for eager's results, bit for bit"
    if len({(node.meta.get("custom") or {}).get("stream") or 0 for node in graph.nodes}) > 1:
        return "the graph runs on several streams, and a fused op runs on one"
    return None


def _without_shared_work(graph: Graph, found: Findings) -> Findings:
    """Declines the sites whose work Inductor, or another site, would have to do as well."""
    shared = NEEDED_BY_BACKWARD if stage_of(graph) is Stage.FORWARD else _NEEDED_ELSEWHERE
    while sites := [site for _, site in kept(found)]:
        leaves = {node: site.leaves for site in sites for node in site.replaced}
        needed = nodes.needed(graph, leaves)
        left = needed - leaves.keys()
        reasons = {site: shared for site in sites if site.core & left} or {
            site: "another site takes it in" for site in sites if needed.isdisjoint(site.replaced)
        }
        if not reasons:
            break
        found = [(f, s.unless(reasons.get(s)) if isinstance(s, Site) else s) for f, s in found]
    return found
