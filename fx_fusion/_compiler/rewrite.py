"""Replaces sites by what their fusions emit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._compiler.find import Finding
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.readers import ATTENTION
from fx_fusion.patterns.graph.sizes import as_size
from fx_fusion.patterns.sites.draft import copy_instead, rejoined
from fx_fusion.patterns.sites.site import Site

_Launch = tuple[Fusion[Any], list[Site[Any]]]


def rewrite(graph: Graph, kept: Iterable[Finding[Site[Any]]]) -> dict[Site[Any], Node]:
    """The call that now computes each site. One that finds no place in the graph has none."""
    build, calls, made = Builder(graph), dict[Site[Any], Node](), list[Node]()
    pending = sorted(launches(kept), key=lambda each: max(each[1][-1].replaced), reverse=True)
    while pending:
        fusion, sites = pending.pop()
        if results := _replace(build, fusion, sites):
            call = results[0].all_input_nodes[0] if op(results[0]) is getitem else results[0]
            calls |= dict.fromkeys(sites, call)
            made += results
        elif len(sites) > 1:
            pending += [(fusion, [site]) for site in reversed(sites)]
    if made:
        _tidy(build, made)
    return calls


def launches(kept: Iterable[Finding[Site[Any]]]) -> Iterator[_Launch]:
    groups: dict[Fusion[Any], list[list[Site[Any]]]] = defaultdict(list)
    for fusion, site in kept:
        if groups[fusion] and fusion.shares_launch(site, groups[fusion][-1]):
            groups[fusion][-1].append(site)
        else:
            groups[fusion].append([site])
    return ((fusion, sites) for fusion in groups for sites in groups[fusion])


def _replace(build: Builder, fusion: Fusion[Any], sites: list[Site[Any]]) -> list[Node]:
    replaced = [node for site in sites for node in site.replaced]
    anchor = _make_room(replaced, [build.current(node) for site in sites for node in site.leaves])
    if anchor is None:
        return []
    build.anchor, build.origin = anchor, replaced[-1]
    results = fusion.emit(sites, build)
    for old, new in build.outputs(sites, results):
        build.replace(old, new)
    return results


def _make_room(outputs: Sequence[Node], leaves: Sequence[Node]) -> Node | None:
    """An anchor that comes after all of `leaves` and before all users of `outputs`.

    Users that come too early are moved. None if that is impossible, or would reorder side effects.
    """
    last = max(min(outputs), *leaves)
    early = set(
        nodes.ancestors(outputs, lambda node: [user for user in node.users if user <= last])
    )
    if early.intersection(leaves) or any(map(_has_effect, early)):
        return None
    anchor = last.next
    for node in sorted(each for each in early if each <= last):
        anchor.prepend(node)
    return min(early | {anchor})


def _has_effect(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return nodes.is_collective(node) or (is_random and op(node) not in ATTENTION)


def _tidy(build: Builder, made: list[Node]) -> None:
    """Erases what the sites replaced, and the concatenations of what one op has joined."""
    # A question about its size would keep a replaced node, and all before it, in the graph.
    queries = build.graph.find_nodes(op="call_function", target=aten.sym_size.int)
    waits = {user for each in build.spare for user in each.users if nodes.is_collective(user)}
    spare = build.spare | waits
    needed = nodes.needed(build.graph, {}, spare) if queries else set()
    for query in queries:
        if query.args[0] not in needed and example_size(as_size(query)):
            build.answer(query)
    build.graph.eliminate_dead_code(
        lambda node: bool(node.users) or (node not in spare and nodes.stays(node))
    )
    views = nodes.ancestors(made, lambda node: filter(nodes.is_view, node.users))
    for cat in sorted({user for view in views for user in view.users}):
        if source := rejoined(cat):
            copy_instead(cat, source)
