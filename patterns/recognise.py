"""A graph to its sites."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch.fx import Graph, Node

from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import example_sizes
from fx_fusion.patterns.adaln import find_adaln
from fx_fusion.patterns.attention import is_qk_norm
from fx_fusion.patterns.linear_gelu import linear_gelu_at
from fx_fusion.patterns.near_misses import near_miss, unsupported_rotations
from fx_fusion.patterns.norm_rope import NormRopeFinder
from fx_fusion.patterns.norms import find_norms
from fx_fusion.patterns.readers import rigid_nodes
from fx_fusion.patterns.rotations import find_rotations
from fx_fusion.patterns.sites import Part, Site
from fx_fusion.patterns.sizes import Size, assuming
from fx_fusion.patterns.widths import has_symbolic_widths, width_symbols


def recognise(graph: Graph, decide: Callable[[list[Site]], None]) -> tuple[list[Site], set[Size]]:
    """Every site, and the symbols to pin before those are fused that `decide` has not declined."""
    widths: set[Size] = set()
    if has_symbolic_widths(graph):
        with assuming(example_sizes()):
            candidates = _find_sites(graph)
        widths = width_symbols(candidates)
    declined: list[Site] = []
    while True:
        with assuming(widths):
            sites = _find_sites(graph)
            decide(sites)
        found = {part.node for site in sites for part in site.parts}
        lost = [site for site in declined if found.isdisjoint(part.node for part in site.parts)]
        sites = sorted(sites + lost, key=_last_node)
        needed = width_symbols(sites) & widths if widths else widths
        if needed == widths or all(site.declined for site in sites):
            return sites, needed
        # A proof may have rested on a symbol that will not be pinned after all.
        widths, declined = needed, [site for site in sites if site.declined and site.parts]


def _last_node(site: Site) -> Node:
    return max(site.replaced or [site.parts[0].node])


def _find_sites(graph: Graph) -> list[Site]:
    norms = find_norms(graph)
    rotations, misses = find_rotations(graph, norms)

    heads, sites = NormRopeFinder(norms, rotations, rigid_nodes(graph)), []
    for seed in [*rotations, *(norm for norm in norms if is_qk_norm(norm, norms[norm]))]:
        if seed not in heads.taken:
            sites.append(heads.site(seed))
    # A norm that is rotated and also read as it is gets a second result.
    needed = live_nodes(graph, sites)
    for norm in [part.node for site in sites for part in site.parts if part.kind == "norm_rope"]:
        if norm in needed:
            second = heads.site(norm, joins=False)
            if not second.declined:
                sites.append(replace(second, parts=[]))

    others = {norm: each for norm, each in norms.items() if norm not in heads.taken}
    for norm in list(others):
        if reason := near_miss(norm, norms[norm].width, misses):
            sites.append(Site([Part("near_miss", norm, nodes.shape(norm))], declined=reason))
            del others[norm]
    sites += unsupported_rotations(misses, norms.keys() - heads.taken - others.keys())
    sites += find_adaln(others)
    sites += filter(None, map(linear_gelu_at, graph.nodes))
    return sorted(sites, key=_last_node)


def live_nodes(graph: Graph, sites: Iterable[Site]) -> set[Node]:
    """What Inductor would still compute, were all sites fused that are not declined."""
    leaves = {node: site.leaves for site in sites if not site.declined for node in site.replaced}
    roots = [node for node in graph.nodes if node.op != "placeholder" and node.is_impure()]

    def inputs(node: Node) -> Iterable[Node]:
        if node in leaves:
            return leaves[node]
        return node.all_input_nodes if nodes.reads_values(node) else ()

    needed = set(nodes.ancestors(roots, inputs))
    return needed - leaves.keys()
