"""An error of ours costs the user a graph's fusions, and never the compilation.

The backend starts over with stock Inductor, which also covers an error that our rewrite causes
later on. A backward graph is compiled later, and starts over by itself. Where nothing of ours
surrounds the compilation, as with `options()`, the pass puts the graph back as it found it.
"""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node, map_arg

from fx_fusion._compiler.report import place_of
from fx_fusion._torch import inductor, tracing


@dataclass
class _Attempt:
    """`suspect` says why a failure of this compilation may be ours."""

    suspect: str | None = None
    restores: list[Callable[[], None]] = field(default_factory=list)


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def first_ours(ours: Callable[[], Any], stock: Callable[[], Any]) -> Any:
    token = _attempt.set(attempt := _Attempt())
    try:
        return ours()
    except Exception as error:
        if attempt.suspect is None or tracing.is_a_restart(error):
            raise
        failure = f"{attempt.suspect}: {_described(error)}"
    finally:
        _attempt.reset(token)
    for restore in attempt.restores:
        restore()
    compiled = stock()  # if this fails too, its error is the one that the user needs
    _warn(failure)
    return compiled


def note_rewrite(place: str) -> None:
    if attempt := _attempt.get():
        attempt.suspect = attempt.suspect or f"after it rewrote {place}"


def before_rewriting(graph: Graph) -> None:
    """For a graph of Dynamo's, from which stock Inductor would start over."""
    if attempt := _attempt.get():
        attempt.restores.insert(0, _checkpoint(graph))


def under(graph: Graph, *, strict: bool) -> contextlib.AbstractContextManager[None]:
    """Surrounds one pass over `graph`."""
    return _caught(None if strict or _attempt.get() else _checkpoint(graph), strict)


def under_a_proof(*, strict: bool) -> contextlib.AbstractContextManager[None]:
    """Surrounds work that leaves nothing to put back."""
    return _caught(None if strict or _attempt.get() else lambda: None, strict)


@contextlib.contextmanager
def _caught(restore: Callable[[], None] | None, strict: bool) -> Iterator[None]:
    attempt = _attempt.get()
    try:
        yield
    except Exception as error:
        if restore:
            failure = f"at {_place(error)}: {_described(error)}"
            restore()
            return _warn(failure)
        if attempt:
            attempt.suspect = f"at {_place(error)}"
        raise
    finally:
        if attempt and strict:
            attempt.suspect = None


def _checkpoint(graph: Graph) -> Callable[[], None]:
    saved = [(node, node.target, node.args, node.kwargs, node.meta.copy()) for node in graph.nodes]

    def restore() -> None:
        output, restored = graph.output_node(), dict[Node, Node]()
        for old, target, args, kwargs, meta in saved:
            node = graph.create_node(old.op, target) if inductor.is_erased(old) else old
            node.target, node.meta, restored[old] = target, meta, node
            node.args, node.kwargs = map_arg((args, kwargs), restored.__getitem__)
            if node is not output:
                output.prepend(node)
        kept = set(restored.values())
        added = [node for node in graph.nodes if node not in kept]
        for node in added:
            node.args, node.kwargs = (), {}
        for node in added:
            graph.erase_node(node)
        if (module := graph.owning_module) is not None:
            module.recompile()

    return restore


def _place(error: Exception) -> str:
    """The place in the model of the innermost node that the failed code had in hand."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for each in frame.f_locals.values():
            if isinstance(each, Node) and each.meta.get("stack_trace"):
                return place_of(each)
    return "no one site"


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _warn(failure: str) -> None:
    warnings.warn(
        f"fx_fusion failed, and leaves this graph to Inductor. It failed {failure}\n"
        "Please report this as a bug; fx_fusion.config.strict = True shows the traceback.",
        stacklevel=2,
    )
