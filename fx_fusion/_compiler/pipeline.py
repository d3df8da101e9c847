"""Find, decide, rewrite, go in place and report: for the backend, `explain` and the tests."""

import functools
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._autograd import probing
from fx_fusion._autograd.grafting import graft
from fx_fusion._autograd.probe import Probe, examples_of
from fx_fusion._compiler import devices, safety_net
from fx_fusion._compiler.decide import decide, decide_for_training
from fx_fusion._compiler.find import Findings, find, kept
from fx_fusion._compiler.inplace import allow_in_place, inplace_map
from fx_fusion._compiler.late_reads import copy_into_written_joins, read_before_writes
from fx_fusion._compiler.report import Row, place_of, rows_of
from fx_fusion._compiler.rewrite import launches, rewrite
from fx_fusion._compiler.storage import separate_gradients, separate_results, settle_unknown_strides
from fx_fusion._compiler.symbolic_sizes import join_unknown_sizes, spell_out_offsets
from fx_fusion._config import Settings
from fx_fusion._fusions.fusion import FUSIONS, Fusion, Phase
from fx_fusion._torch import attention, lowering
from fx_fusion._torch.graphs import Stage, stage_of
from fx_fusion._torch.observers import count, observed
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.draft import Draft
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
    outcomes = observed(graph, "before_autograd", lambda: _graft(probing.trace(graph), settings))
    log.info("for training, %s", _summary([each.row for each in outcomes]))
    return outcomes


def _graft(probe: Probe, settings: Settings) -> list[Outcome]:
    # Layers are only found. They will store their results, which a site may count on.
    fusions = [each for each in FUSIONS if each.phase is Phase.LAYERS or each.is_differentiable]
    verdicts = functools.partial(decide_for_training, settings, probe)
    found = find(Draft(probe.graph, probe.opaque_nodes), fusions, settings.off, verdicts)
    ours = [(fusion, each) for fusion, each in found if fusion.is_differentiable]
    outcomes = _rewritten(ours, lambda x: graft(probe, launches(x), safety_net.before_rewriting))
    if probe.doubt and outcomes:
        message = f"fx_fusion fuses nothing that needs a gradient, as {probe.doubt}"
        warnings.warn(message, stacklevel=2)
    return outcomes


def fuse(graph: Graph, settings: Settings) -> list[Outcome]:
    """The first post-grad pass, which leaves the graph functional."""
    tensors = [nodes.value(node) for node in graph.nodes if nodes.is_tensor(node)]
    is_unable = all(devices.why_unable(each, settings) for each in {x.device for x in tensors})
    if is_unable and not settings.strict:
        devices.warn_if_unable(tensors, settings)
        return []
    scan, draft, outcomes = Scan(graph, settings.off), None, list[Outcome]()

    def run(fusions: list[Fusion[Any]]) -> list[Outcome]:
        nonlocal draft
        draft = draft or Draft(graph)
        found = find(draft, fusions, settings.off, functools.partial(decide, settings))
        draft = None if kept(found) else draft
        return _rewritten(found, functools.partial(rewrite, graph))

    wanted = (
        each
        for each in FUSIONS
        if each.is_on_by_default or each.flag not in settings.off
        if scan.trains or not each.phase.follows_autograd
    )
    for phase, fusions in itertools.groupby(wanted, lambda each: min(each.phase, Phase.HEADS)):
        name = "sites" if phase is Phase.HEADS else phase.name.lower()
        outcomes += observed(graph, name, functools.partial(run, list(fusions)))
    if scan.stage is Stage.BACKWARD:  # the forward has reported the sites that are repeated here
        outcomes = [each for each in outcomes if each.call]
    log.info("%s", _summary([each.row for each in outcomes]))
    if settings.strict:
        _refuse_declined([each for each in outcomes if each.fusion.flag not in settings.off])
    return outcomes


def _rewritten(found: Findings, rewrite: Callable[[Any], Mapping[Any, Node]]) -> list[Outcome]:
    rows = [(fusion, each, row) for fusion, each in found for row in rows_of(each)]
    calls = rewrite(kept(found))
    if calls:
        safety_net.note_rewrite(place_of(next(iter(calls.values()))))
    count(row.kind for _, each, row in rows if each in calls)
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
    for call in nodes.our_calls(graph):
        separate_results(call)
    for call in (ours := nodes.our_calls(graph)):
        lowering.lower_directly(call)
    if ours:
        safety_net.note_rewrite(place_of(ours[0]))
        spell_out_offsets(graph)
        read_before_writes(graph)
        copy_into_written_joins(graph)
        settle_unknown_strides(graph)
        join_unknown_sizes(graph)
        if stage_of(graph) is Stage.BACKWARD:
            separate_gradients(graph, inplace_map())
    attention.give_one_layout(graph)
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
