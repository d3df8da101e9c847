"""A graph to its sites."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from fx_fusion.patterns import nodes
from fx_fusion.patterns.adaln import AdaLNFinder
from fx_fusion.patterns.attention import is_qk_norm
from fx_fusion.patterns.linear_gelu import linear_gelu_at
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.norm_rope import NormRopeFinder
from fx_fusion.patterns.norms import find_norms
from fx_fusion.patterns.rotations import NearMiss, find_rotations
from fx_fusion.patterns.simplify import simplify
from fx_fusion.patterns.sites import Part, Site

_NO_PAIRS = (
    "its channels are mixed, but not in pairs of neighbours or of channels that are half of the "
    "rotated width apart"
)


def recognise(graph: Graph) -> list[Site]:
    """Every site, in the order of the graph. Only `simplify` changes the graph."""
    simplify(graph)
    norms = find_norms(graph)
    rotations, misses = find_rotations(graph, norms)

    heads, sites = NormRopeFinder(norms, rotations), []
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
        if reason := _near_miss(norm, misses):
            sites.append(Site([Part("near_miss", norm, nodes.shape(norm))], declined=reason))
            del others[norm]
    sites += AdaLNFinder(others).sites()
    sites += filter(None, map(linear_gelu_at, graph.nodes))
    return sorted(sites, key=lambda site: max(site.replaced or [site.parts[0].node]))


def live_nodes(graph: Graph, sites: Iterable[Site]) -> set[Node]:
    """The nodes that Inductor would still compute if those sites that are not declined were fused."""
    leaves = {node: site.leaves for site in sites if not site.declined for node in site.replaced}
    roots = [node for node in graph.nodes if node.op != "placeholder" and node.is_impure()]

    def inputs(node: Node) -> Iterable[Node]:
        if node in leaves:
            return leaves[node]
        return node.all_input_nodes if nodes.reads_values(node) else ()

    needed = set(nodes.ancestors(roots, inputs))
    return needed - leaves.keys()


def _near_miss(norm: Node, misses: dict[Node, NearMiss]) -> str | None:
    """Why a sum of products of two different parts of `norm` is no rotation."""
    products = [n for n in nodes.consumers(norm, _moves) if op(n) in (aten.mul, aten.addcmul)]
    parted = any(op(node) in nodes.SLICES for node in _reached(norm))
    sums = [
        user
        for product in products
        for user in nodes.consumers(product, lambda n: _moves(n) or _scales(n))
        if op(user) in (aten.add, aten.sub)
    ]
    mixed = [node for node in sums if sums.count(node) > 1]
    if not parted or not mixed:
        return None
    found = [misses[node] for each in mixed for node in (each, *_reached(each)) if node in misses]
    reason = str(max(found, key=lambda miss: miss.rank)) if found else _NO_PAIRS
    return f"almost a rotation: {reason}"


def _moves(node: Node) -> bool:
    return op(node) in nodes.MOVES


def _scales(node: Node) -> bool:
    return op(node) in (aten.mul, aten.div) and not nodes.is_tensor(node.args[1])


def _reached(node: Node) -> Iterator[Node]:
    """The nodes that `node` is moved into."""
    return nodes.ancestors([node], lambda each: filter(_moves, each.users))
