"""Find, decide, rewrite, go in place and report: for the backend, `explain` and the tests."""

import functools
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._compiler import attention_gradients, devices, safety_net
from fx_fusion._compiler.decide import decide, decide_for_training, why_nothing
from fx_fusion._compiler.find import Findings, find, kept
from fx_fusion._compiler.gradient_storage import separate_gradients
from fx_fusion._compiler.grafting import graft
from fx_fusion._compiler.inplace import allow_in_place, inplace_map
from fx_fusion._compiler.report import Row, place_of, rows_of
from fx_fusion._compiler.rewrite import rewrite
from fx_fusion._compiler.rotate_shards import rotate_shards
from fx_fusion._config import Settings
from fx_fusion._fusions import FUSIONS, run_sums
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._inductor import lowering, probing
from fx_fusion._inductor.probe import examples_of, traced
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import is_a_backward, is_either_half, mark_as_whole
from fx_fusion.patterns.sites.scan import Scan

log = logging.getLogger("fx_fusion")
_NO_PLACE = "one of its operands is computed from one of its results"


@dataclass(frozen=True)
class Outcome:
    """What became of one subject. `call` is the node that now computes it."""

    fusion: Fusion[Any]
    row: Row
    call: Node | None
    is_optional: bool


def fuse_for_training(graph: Graph, settings: Settings) -> list[Outcome]:
    """The pass on Dynamo's graph. What it leaves, `fuse` will find again."""
    if not (settings.training and probing.is_for_training(graph)):
        return []
    used = {x.device for node in graph.nodes for x in examples_of(node)}
    if all(devices.why_unable(each, settings) for each in used):
        return []
    probe = probing.trace(graph)
    mark_as_whole(probe.graph)
    # Those that go first are only found. They will store their results, which a site may count on.
    fusions = [each for each in FUSIONS if each.goes_first or each.is_differentiable]
    opaque = {
        node for node in probe.graph.nodes if node.op == "call_function" and traced(node).is_opaque
    }
    verdicts = functools.partial(decide_for_training, settings, probe)
    found = find(probe.graph, fusions, settings.off, verdicts, opaque, for_training=True)
    ours = [(fusion, each) for fusion, each in found if fusion.is_differentiable]
    outcomes = _rewritten(ours, functools.partial(graft, probe))
    if probe.doubt and outcomes:
        warnings.warn(
            f"fx_fusion fuses nothing that needs a gradient, as {probe.doubt}", stacklevel=2
        )
    log.info("for training, %s", _summary([each.row for each in outcomes]))
    return outcomes


def fuse(graph: Graph, settings: Settings) -> list[Outcome]:
    """The first post-grad pass, which leaves the graph functional."""
    tensors = [nodes.value(node) for node in graph.nodes if nodes.is_tensor(node)]
    is_unable = all(devices.why_unable(each, settings) for each in {x.device for x in tensors})
    if is_unable and not settings.strict:
        devices.warn_if_unable(tensors, settings)
        return []
    rotate_shards(graph, settings)
    attention_gradients.split_matmuls(graph)
    _refine(graph, settings)
    first = [each for each in FUSIONS if each.goes_first]
    scan, outcomes = Scan(graph, for_training=settings.training), []
    if any(True for each in first for _ in each.find(scan)):  # most graphs have none
        outcomes += _rewrite_with(first, graph, settings, for_training=settings.training)
    outcomes += _rewrite_with([each for each in FUSIONS if each not in first], graph, settings)
    if is_a_backward(graph):  # the forward has reported the sites that are computed again here
        outcomes = [each for each in outcomes if each.call]
    log.info("%s", _summary([each.row for each in outcomes]))
    if settings.strict:
        _refuse_declined([each for each in outcomes if each.fusion.flag not in settings.off])
    return outcomes


def _refine(graph: Graph, settings: Settings) -> None:
    if not (settings.training and is_either_half(graph)) or why_nothing(graph):
        return
    for fusion in FUSIONS:
        if fusion.flag not in settings.off:
            fusion.refine(graph)
    run_sums.round_totals(graph)


def _rewrite_with(
    fusions: list[Fusion[Any]], graph: Graph, settings: Settings, *, for_training: bool = False
) -> list[Outcome]:
    verdicts = functools.partial(decide, settings)
    found = find(graph, fusions, settings.off, verdicts, for_training=for_training)
    return _rewritten(found, functools.partial(rewrite, graph))


def _rewritten(found: Findings, rewrite: Callable[[Any], Mapping[Any, Node]]) -> list[Outcome]:
    rows = [(fusion, each, row) for fusion, each in found for row in rows_of(each)]
    calls = rewrite(kept(found))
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
    """The second one, behind Inductor's own. It says how calls are to be lowered."""
    ours = [node for node in graph.nodes if nodes.namespace(node) == "fx_fusion"]
    for call in ours:
        lowering.lower_with(call, lowering.lower_call)
    if ours:
        safety_net.note_rewrite(place_of(ours[0]))
        if is_a_backward(graph):
            separate_gradients(graph, inplace_map())
    attention_gradients.give_one_layout(graph)
    if settings.inplace:
        allow_in_place(graph, settings)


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
