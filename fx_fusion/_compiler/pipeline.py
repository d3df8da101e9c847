"""Find, decide, rewrite, go in place and report: for the backend, `explain` and the tests."""

import functools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._compiler import devices, safety_net
from fx_fusion._compiler.decide import decide
from fx_fusion._compiler.find import find, kept
from fx_fusion._compiler.inplace import go_in_place
from fx_fusion._compiler.report import Row, place_of, rows_of
from fx_fusion._compiler.rewrite import rewrite
from fx_fusion._compiler.rotate_shards import rotate_shards
from fx_fusion._config import Settings
from fx_fusion._fusions import FUSIONS
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._inductor import lowering
from fx_fusion._inductor.lowering import is_in_place
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.scan import Scan

log = logging.getLogger("fx_fusion")
_NO_PLACE = "one of its operands is computed from one of its results"


@dataclass(frozen=True)
class Outcome:
    """What became of one subject. `call` is the node that now computes it."""

    fusion: Fusion[Any]
    draft: Row
    call: Node | None
    is_optional: bool

    @property
    def row(self) -> Row:
        return replace(self.draft, in_place=self.call is not None and is_in_place(self.call))


def fuse(graph: Graph, settings: Settings) -> list[Outcome]:
    """The first pass, which leaves the graph functional."""
    tensors = [nodes.value(node) for node in graph.nodes if nodes.is_tensor(node)]
    is_unable = all(devices.why_unable(each, settings) for each in {x.device for x in tensors})
    if is_unable and not settings.strict:
        devices.warn_if_unable(tensors, settings)
        return []
    rotate_shards(graph, settings)
    first = [each for each in FUSIONS if each.goes_first]
    has_first = any(True for each in first for _ in each.find(Scan(graph)))  # most graphs have none
    outcomes = _rewrite_with(first, graph, settings) if has_first else []
    outcomes += _rewrite_with([each for each in FUSIONS if each not in first], graph, settings)
    log.info("%s", _summary([each.row for each in outcomes]))
    if settings.strict:
        _refuse_declined([each for each in outcomes if each.fusion.flag not in settings.off])
    return outcomes


def _rewrite_with(fusions: list[Fusion[Any]], graph: Graph, settings: Settings) -> list[Outcome]:
    found = find(graph, fusions, settings.off, functools.partial(decide, settings))
    rows = [(fusion, each, row) for fusion, each in found for row in rows_of(each)]
    calls: Mapping[Any, Node] = rewrite(graph, kept(found))
    if calls:
        safety_net.note_rewrite(place_of(next(iter(calls.values()))))
    return [
        Outcome(
            fusion,
            row if each in calls or row.reason else row.declined(_NO_PLACE),
            calls.get(each),
            all(subject.is_optional for subject in each.subjects),
        )
        for fusion, each, row in rows
    ]


def finish(graph: Graph, settings: Settings) -> None:
    """The second pass, behind Inductor's own."""
    for node in graph.nodes:
        if nodes.namespace(node) == "fx_fusion":
            lowering.teach_lowering(node.target)
    if settings.inplace:
        go_in_place(graph, settings)


def _refuse_declined(outcomes: Sequence[Outcome]) -> None:
    required = [each for each in outcomes if not each.is_optional]
    rows = [o.row for o in required if o.row.reason and not o.fusion.excuses(o.row.reason)]
    lines = [f"\n  {row.kind} at {row.module} ({row.source}): {row.reason}" for row in rows]
    if lines:
        raise RuntimeError(f"fx_fusion.config.strict is set, and it declined:{''.join(lines)}")


def _summary(rows: Sequence[Row]) -> str:
    fused = Counter(row.kind for row in rows if row.fused)
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(fused.items()))
    return f"fused {fused.total()} of {len(rows)} sites" + (f" ({kinds})" if kinds else "")
