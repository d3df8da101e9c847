"""Has the ranks of a group agree before any of them changes its collectives.

No rank can tell from its own graph what the others compile, so they compare proposals. They do it
through the group's store: a collective would hang if a rank never came to vote. The pass cannot
hold the vote, as it does not run on a cache hit. It stops the compilation with its proposals, which
caches nothing, and a second compilation has the agreed ones in its cache key.
"""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.fx import GraphModule

from fx_fusion._compiler import inductor

log = logging.getLogger("fx_fusion")

PATIENCE = timedelta(seconds=30)


@dataclass(frozen=True)
class Proposal:
    """A change to the collectives of one group. `traces` are the stack traces of those."""

    group: str
    change: str
    traces: tuple[str, ...] = field(repr=False)


Agreed = tuple[Proposal, ...] | None  # None until there has been a vote


class VoteNeeded(BaseException):
    """Leaves `compile_fx`, which would wrap an ordinary exception."""

    def __init__(self, proposals: Iterable[Proposal]) -> None:
        self.proposals = tuple(proposals)


_changed: dict[str, str] = {}  # the group of each collective that has been changed, by its trace


def compile_with_peers(module: GraphModule, compile_with: Callable[[Agreed], Any]) -> Any:
    if not (dist.is_available() and dist.is_initialized() and _is_one_inference_graph(module)):
        return compile_with(())
    agreed: tuple[Proposal, ...] = ()
    try:
        compiled = compile_with(None)
    except VoteNeeded as vote:
        agreed = tuple(each for each in vote.proposals if _is_carried(each))
        compiled = compile_with(agreed)
    changes = {trace: each.group for each in agreed for trace in each.traces}
    traces = dict.fromkeys(node.meta.get("stack_trace", "") for node in module.graph.nodes)
    for trace in traces:
        if trace in _changed and trace not in changes:
            _confirm_return(trace, _changed[trace])
    _changed.update(changes)
    return compiled


def _is_one_inference_graph(module: GraphModule) -> bool:
    """A backward graph is compiled too late for a vote, and ranks may take different branches."""
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    has_backward = any(getattr(value, "grad_fn", None) for value in values)
    return not has_backward and not any(isinstance(each, GraphModule) for each in module.children())


def _is_carried(proposal: Proposal) -> bool:
    motion = f"{proposal.change}{[_without_folders(trace) for trace in proposal.traces]}"
    is_carried = _all_ranks_say(motion, proposal.group, PATIENCE)
    outcome = "rotates before its all-gathers" if is_carried else "keeps its all-gathers"
    log.info("process group %s %s", proposal.group, outcome)
    return is_carried


def _confirm_return(trace: str, group: str) -> None:
    """The other ranks may still be running the code that they compiled after the vote."""
    if not _all_ranks_say(f"keep {_without_folders(trace)}", group, 10 * PATIENCE):
        raise RuntimeError(
            "fx_fusion moved RoPE in front of an all-gather on all ranks, and this rank alone has "
            "recompiled to a graph that does not allow that. Take the same branches on all ranks, "
            f"or compile with options=fx_fusion.options(), which changes no collective.\n{trace}"
        )


def _all_ranks_say(motion: str, group: str, patience: timedelta) -> bool:
    """The first rank to reach a verdict sets it for all, and for good."""
    found = inductor.store_and_place(group)
    if found is None:
        return False
    store, rank, size = found
    key = f"fx_fusion/{hashlib.sha256(motion.encode()).hexdigest()}"
    if not store.check([key]):
        store.set(f"{key}/{rank}", "")
        try:
            store.wait([f"{key}/{each}" for each in range(size)], patience)
        except RuntimeError:
            store.compare_set(key, "", "no")
    return store.compare_set(key, "", "yes") == b"yes"


def _without_folders(trace: str) -> str:
    return re.sub(r'File ".*[/\\]', "", trace)
