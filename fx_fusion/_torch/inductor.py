"""What a pass needs of Inductor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._inductor.config as config
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import custom_graph_pass
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["GraphPass", "OpOverload", "OpOverloadPacket", "config", "tree_leaves", "tree_map_only"]

# From torch 2.13, a pass of this class is also told whether its graph is for inference.
_AWARE: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
GraphPass: Any = _AWARE or custom_graph_pass.CustomGraphPass


def run_pass(graph_pass: Callable[..., Any], graph: Graph, context: Mapping[str, Any]) -> None:
    """Calls a pass as Inductor would. `context` is what Inductor has told ours."""
    graph_pass(graph, **(context if _AWARE and isinstance(graph_pass, _AWARE) else {}))


def asks_for_eager_numerics() -> bool:
    """By `numerics`, from torch 2.14, or by one of the flags that it implies."""
    flags = (getattr(config, name, False) for name in ("strict_pointwise", "strict_reduction"))
    return getattr(config, "numerics", "default") != "default" or any(flags)


def overload_of(op: Any) -> Any:
    """The op behind a `torch.library.custom_op`, or else `op` itself."""
    return getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op


def is_erased(node: Node) -> bool:
    return node._erased


def time_on_gpu(run: Callable[[], Any]) -> float:
    """The least of several calls, in milliseconds."""
    from torch._inductor.runtime.benchmarking import InductorBenchmarker

    return InductorBenchmarker().benchmark_gpu(run)


def hold_up_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def trace(function: Callable[..., Any], values: Sequence[Any]) -> Graph:
    """A function without writes, on fake tensors, as Inductor's passes would see it."""
    from torch._inductor.compile_fx import view_to_reshape
    from torch._inductor.pattern_matcher import fwd_only

    module = run_fake(lambda *given: fwd_only(function, given), *values)
    view_to_reshape(module)
    return module.graph


def run_fake(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `target` on fake tensors, with each node's value in place of the node."""
    from torch._inductor.virtualized import V

    args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    mode = torch._guards.detect_fake_mode(tree_leaves((args, kwargs))) or V.fake_mode
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)
