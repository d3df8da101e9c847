"""The first pass: recognise, decide, rewrite, and say what happened."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from fx_fusion._compiler import policy, safety_net
from fx_fusion._compiler.concat import remove_concatenations
from fx_fusion._compiler.report import Row, place_of, rows_of
from fx_fusion._compiler.rewrite import rewrite
from fx_fusion._config import Settings
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import pin
from fx_fusion.patterns.recognise import recognise
from fx_fusion.patterns.simplify import Draft
from fx_fusion.patterns.sites import Site

log = logging.getLogger("fx_fusion")


def fuse(graph: Graph, settings: Settings) -> None:
    tensors = [nodes.value(node) for node in graph.nodes if nodes.is_tensor(node)]
    unable = {device: policy.why_unable(device, settings) for device in {t.device for t in tensors}}
    if all(unable.values()) and not settings.strict:
        policy.warn_if_unable(tensors, settings)
        return
    outcomes = apply(graph, settings, unable)
    log.info("%s", _summary([each.row for each in outcomes]))
    if settings.strict:
        _refuse_declined([each.row for each in outcomes if policy.is_wanted(each.site, settings)])


class Outcome(NamedTuple):
    """What became of one part of a site. `call` is the op that now computes it."""

    site: Site
    row: Row
    call: Node | None


def apply(graph: Graph, settings: Settings, unable: policy.Unable) -> list[Outcome]:
    """Fuses what may be fused."""
    draft = Draft(graph)
    decide = functools.partial(policy.decide, draft.graph, settings, unable)
    found, widths = recognise(draft.graph, decide)
    pin(widths)
    sites = [draft.original(site) for site in found]
    drafts = {site: rows_of(each) for site, each in zip(sites, found, strict=True)}
    draft.adopt([site for site in found if not site.declined])
    calls = rewrite(graph, sites)
    remove_concatenations(graph, policy.removable_cats(graph, settings, unable))
    if calls:
        safety_net.note_rewrite(place_of(next(iter(calls.values()))))
    return [
        Outcome(site, row if site in calls else row.declined(str(site.declined)), calls.get(site))
        for site in sites
        for row in drafts[site]
    ]


def _refuse_declined(rows: Sequence[Row]) -> None:
    lines = [f"\n  {r.kind} at {r.module} ({r.source}): {r.reason}" for r in rows if not r.fused]
    if lines:
        raise RuntimeError(f"fx_fusion.config.strict is set, and it declined:{''.join(lines)}")


def _summary(rows: Sequence[Row]) -> str:
    fused = Counter(row.kind for row in rows if row.fused)
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(fused.items()))
    return f"fused {fused.total()} of {len(rows)} sites" + (f" ({kinds})" if kinds else "")
