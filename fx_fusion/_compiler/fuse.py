"""The first pass: recognise, decide, rewrite, and say what happened."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence

from torch.fx import Graph, Node

from fx_fusion._compiler import policy
from fx_fusion._compiler.concat import remove_concatenations
from fx_fusion._compiler.report import Row, rows_of
from fx_fusion._compiler.rewrite import rewrite
from fx_fusion._config import Settings
from fx_fusion.patterns import nodes
from fx_fusion.patterns.recognise import recognise
from fx_fusion.patterns.simplify import simplify
from fx_fusion.patterns.sites import Site

log = logging.getLogger("fx_fusion")


def fuse(graph: Graph, settings: Settings) -> None:
    tensors = [nodes.value(node) for node in graph.nodes if nodes.is_tensor(node)]
    devices = {tensor.device for tensor in tensors}
    if all(policy.why_unable(device, settings) for device in devices):
        policy.warn_if_unable(tensors, settings)
        return
    sites = recognise(graph)
    for site in sites:
        for node in site.replaced:
            site.declined = site.declined or policy.why_unable(nodes.value(node).device, settings)
    rows = apply(graph, sites, settings)
    log.info("%s", _summary([row for row, _ in rows]))
    if settings.strict:
        wanted = {part for site in sites if policy.is_wanted(site, settings) for part in site.parts}
        parts = [part for site in sites for part in site.parts]
        declined = [
            row for (row, _), part in zip(rows, parts, strict=True) if part in wanted and row.reason
        ]
        if declined:
            lines = (
                f"\n  {row.kind} at {row.module} ({row.source}): {row.reason}" for row in declined
            )
            raise RuntimeError(
                f"fx_fusion.config.strict is set, and sites were declined:{''.join(lines)}"
            )


def apply(graph: Graph, sites: Sequence[Site], settings: Settings) -> list[tuple[Row, Node | None]]:
    """Fuses what may be fused. Returns a row for each part, with the op that now computes it."""
    policy.decide(graph, sites, settings)
    drafts = {site: rows_of(site) for site in sites}
    calls = rewrite(graph, sites)
    if calls:
        graph.eliminate_dead_code()
        simplify(graph)
    if cats := policy.removable_cats(graph, settings):
        remove_concatenations(graph, cats)
        graph.eliminate_dead_code()
    return [
        (row if site in calls else row.declined(str(site.declined)), calls.get(site))
        for site in sites
        for row in drafts[site]
    ]


def _summary(rows: Sequence[Row]) -> str:
    fused = Counter(row.kind for row in rows if row.fused)
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(fused.items()))
    return f"fused {fused.total()} of {len(rows)} sites" + (f" ({kinds})" if kinds else "")
