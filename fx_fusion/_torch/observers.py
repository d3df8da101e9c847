"""Shows our phases where torch shows its own passes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch._dynamo.utils import counters
from torch._logging import trace_structured
from torch.fx import Graph
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

R = TypeVar("R")


def observed(graph: Graph, phase: str, run: Callable[[], list[R]]) -> list[R]:
    """It is timed, drawn and disabled as `fx_fusion_<phase>`, and `tlparse` gets its result."""
    name, module = f"fx_fusion_{phase}", graph.owning_module
    observer: Any = GraphTransformObserver
    outcomes = observer(module, name).apply_graph_pass(lambda _: run()) or []
    if outcomes:
        trace_structured(
            "artifact",
            metadata_fn=lambda: {"name": f"after_{name}", "encoding": "string"},
            payload_fn=lambda: graph.python_code("self", verbose=True).src,
        )
    return outcomes


def count(kinds: Iterable[str]) -> None:
    counters["inductor"].update(f"fx_fusion_{kind}" for kind in kinds)
