"""What a finder asks of a graph: its stage, its symbolic sizes and its ops' schemas."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch._inductor import inductor_prims  # noqa: F401  (defines prims.fma)
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._sympy.functions import Max

_VISIBLE = "user_visible_output_idxs"  # in the `meta` of a whole graph's output
_STAGE = "fx_fusion_stage"  # there too
_CONTROL_FLOW = ("cond", "while_loop", "while_loop_stack_output", "scan")


class Stage(enum.Enum):
    INFERENCE = "a graph without gradients"
    PROBE = "a training graph before autograd has run"
    FORWARD = "the forward half of one"
    BACKWARD = "its backward half"


def expression(size: torch.SymInt) -> sympy.Expr:
    return size.node.expr


def without_floors_of_one(size: sympy.Expr) -> sympy.Expr:
    """Reads each `Max(1, n)` as `n`."""
    floors = (each for each in size.atoms(Max) if len(each.args) == 2 and each.args[0] == 1)
    return size.xreplace({each: each.args[1] for each in floors})


def holds_statically(condition: sympy.Basic) -> bool:
    """Whether the ranges of the graph's symbols prove `condition`. This adds no guard."""
    shape_env = _shape_env()
    if shape_env is None or not all(
        each in shape_env.var_to_range for each in condition.free_symbols
    ):
        return False
    return shape_env._maybe_evaluate_static(condition) is sympy.true


def pinnable(symbols: set[sympy.Symbol], graph: Graph) -> set[sympy.Symbol]:
    """Those that have a present value, and may be guarded on it.

    Nothing checks a guard in an exported program. Inductor traces a custom op's write twice,
    and fails if a size of it has become a number.
    """
    if not (known := symbols & example_sizes().keys()) or not TracingContext.try_get():
        return set()
    writes = wrapped_writes(graph)
    written = [x.meta["val"] for node in writes for x in node.all_input_nodes if "val" in x.meta]
    shape_env = _shape_env()
    return known.difference(
        _promised_dynamic(shape_env), _checked_at_run_time(shape_env), free_symbols(written)
    )


def wrapped_writes(graph: Graph) -> list[Node]:
    """The calls of custom ops that write, which stay functional until Inductor's last passes."""
    return [x for x in graph.nodes if "auto_functionalized" in getattr(x.target, "__name__", "")]


def pin(symbols: set[sympy.Symbol]) -> None:
    """Guards each symbol on its present value, so that every size built on them is a number."""
    for symbol in sorted(symbols, key=str):
        _shape_env().evaluate_expr(sympy.Eq(symbol, example_size(symbol)))


def _promised_dynamic(shape_env: Any) -> Iterator[sympy.Expr]:
    """The symbols behind `mark_dynamic` and an export's `Dim`, on which a guard is an error."""
    for tracked in shape_env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for dim, constraint in enumerate(constraints):
            size = tracked.fake.shape[dim]
            if constraint and not constraint.warn_only and isinstance(size, torch.SymInt):
                yield from expression(size).free_symbols


def _checked_at_run_time(shape_env: Any) -> Iterator[sympy.Expr]:
    """Before torch 2.16, a backward's assertion names a pinned symbol, which nothing defines."""
    for checks in shape_env.deferred_runtime_asserts.values() if torch.__version__ < "2.16" else ():
        for check in checks:
            yield from check.expr.free_symbols


def example_size(size: int | sympy.Expr) -> int:
    """The size in the call that is being compiled, or 0 if it depends on data."""
    if isinstance(size, int):
        return size
    size = size.xreplace(example_sizes())
    return int(size) if size.is_number else 0


def example_sizes() -> dict[sympy.Symbol, sympy.Integer]:
    shape_env = _shape_env()
    return shape_env.backed_var_to_val if shape_env else {}


def _shape_env() -> Any:
    from torch._inductor.virtualized import V

    context = TracingContext.try_get()  # AOTInductor has none
    return getattr(context.fake_mode if context else V.fake_mode, "shape_env", None)


def restrided_outputs(output: Node) -> set[Node]:
    """The results that Inductor returns with eager's strides, whatever it made them with."""
    results: Any = output.args[0]
    if not isinstance(results, list | tuple):
        return set()
    visible = {at for at in output.meta.get(_VISIBLE, ()) if has_known_strides(results[at])}
    others = {each for at, each in enumerate(results) if at not in visible}
    return {results[at] for at in visible} - others


def has_known_strides(result: Any) -> bool:
    """Inductor does not restore those that depend on data."""
    value = result.meta.get("val") if isinstance(result, Node) else None
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return not (is_dense and free_unbacked_symbols(value.stride()))  # type: ignore[union-attr]


def memory_order(x: torch.Tensor) -> list[int]:
    """The dimensions of a dense tensor, from the outermost in memory. This adds no guard."""

    def rank(stride: Any) -> int:
        size = expression(stride) if isinstance(stride, torch.SymInt) else sympy.Integer(stride)
        return int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(2**16))))

    return sorted(range(x.dim()), key=lambda dim: -rank(x.stride(dim)))


def mark_as_probe(graph: Graph) -> None:
    """It is a whole graph, and none of its results has its strides restored."""
    graph.output_node().meta |= {_VISIBLE: (), _STAGE: Stage.PROBE}


def compares_strides(node: Node) -> bool:
    """Control flow wants the same strides from each branch, and from each turn of a loop."""
    if node.op == "output":
        return _VISIBLE not in node.meta  # a graph that is not known to be whole may be a branch
    return getattr(node.target, "__name__", None) in _CONTROL_FLOW


def stage_of(graph: Graph) -> Stage:
    """The first answer is kept, as the nodes that a rewrite adds have no tags."""
    meta = graph.output_node().meta
    if _STAGE not in meta:
        meta[_STAGE] = _tagged_stage(graph)
    return meta[_STAGE]


def _tagged_stage(graph: Graph) -> Stage:
    """AOTAutograd tags the nodes of a joint graph, and describes the inputs of a whole one."""
    inputs = graph.find_nodes(op="placeholder")
    if not any("partitioner_tag" in node.meta for node in inputs):
        return Stage.INFERENCE
    if described := [node.meta["desc"] for node in inputs if node.meta.get("desc")]:
        is_backward = any(each.is_tangent() for each in described)
    else:  # a region of a larger graph
        results = graph.output_node().all_input_nodes
        is_backward = all(node.meta.get("partitioner_tag") != "is_forward" for node in results)
    return Stage.BACKWARD if is_backward else Stage.FORWARD


def on_real_tensors() -> contextlib.AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def schema_of(op: Any) -> Any:
    return getattr(op, "_schema", None)


def schema(node: Node) -> Any:
    return schema_of(node.target)


def argument(node: Node, name: str) -> Any:
    """An op's argument by name, wherever it was given, or its default."""
    for position, each in enumerate(schema(node).arguments if schema(node) else ()):
        if each.name == name:
            given = position < len(node.args)
            return node.args[position] if given else node.kwargs.get(name, each.default_value)
    return None
