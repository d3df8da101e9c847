"""How Inductor turns our ops into code.

Inductor lowers a graph once all its passes are done. So a choice that is made here is made on the
final graph, and no later pass can undo it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_leaves, tree_map

from fx_fusion._library.family import OPS
from fx_fusion._library.matmuls import SUMS
from fx_fusion._torch.graphs import memory_order

R = TypeVar("R")
# Is given the node, Inductor's own lowering of its op, and its lowered arguments.
Lowering = Callable[..., Any]

# Before that, `as_strided` counts an input's own offset in its storage twice.
KNOWS_INPUT_OFFSETS = torch.__version__ >= "2.16"

_DIRECT_DEVICES = ("cuda",)
_LOWERING = "fx_fusion_lowering"  # in a node's `meta`
_STORED = "inductor_realize_to_strides"  # there too


def lower_with(node: Node, lower: Lowering) -> None:
    """Takes over the lowering of this one node. Other calls of its op stay with Inductor."""
    _intercept(node.target)
    node.meta[_LOWERING] = lower


def lower_directly(node: Node) -> None:
    """For a call of one of our ops, unless its fusion has asked for something else."""
    lower_with(node, node.meta.get(_LOWERING, lower_call))


def as_concatenation(node: Node, stock: Callable[..., Any], matmuls: Sequence[Any]) -> Any:
    """A lowering that has each matmul write its own rows."""
    from fx_fusion._torch.matmuls import lower_concatenation

    return lower_concatenation(matmuls)


def keep_layout(node: Node) -> None:
    """Has Inductor store a dense, elementwise result in the order of its fake value."""
    lower_with(node, _as_traced)


def keeps_layout(node: Node) -> bool:
    return node.meta.get(_LOWERING) is _as_traced


def _as_traced(node: Node, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return with_no_gaps(stock(*args, **kwargs), memory_order(node.meta["val"])[::-1])


def join_any_sizes(node: Node) -> None:
    """For a `cat`. It keeps whatever lowering the node has."""
    lower_with(node, functools.partial(_joined, node.meta.get(_LOWERING, lower_call)))


def _joined(lower: Lowering, node: Node, stock: Any, parts: Any, *args: Any, **kwargs: Any) -> Any:
    from torch._inductor import ir

    try:
        return lower(node, stock, parts, *args, **kwargs)
    except GuardOnDataDependentSymNode:  # it asks only while no part is stored
        first = _boxed(ir.ExternKernel.realize_input(parts[0]))
        return lower(node, stock, [first, *parts[1:]], *args, **kwargs)


def store(node: Node) -> None:
    """Has Inductor compute the node where it stands, and not within its readers."""
    node.meta[_STORED] = True


@functools.cache
def _intercept(op: Any) -> None:
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    # Left to make the fallback, Inductor prints all that the arguments are computed from. Deep in
    # a model, that overflows the stack.
    if op not in lowering.lowerings:
        tag = torch._library.utils.get_layout_constraint_tag(op)
        lowering.make_fallback(op, lowering.tag_to_layout_constraint(tag), warn=False)
    if op.namespace == "fx_fusion":  # they take any strides
        lowering.add_layout_constraint(op, lambda node, *args, **kwargs: (args, kwargs))
    stock = lowering.lowerings[op]

    def lower(*args: Any, **kwargs: Any) -> Any:
        node = V.graph.current_node
        if node and node.target is op and (ours := node.meta.get(_LOWERING)):
            return ours(node, stock, *args, **kwargs)
        return stock(*args, **kwargs)

    lowering.lowerings[op] = lower


def of_final_graph(analyse: Callable[[Graph], R], graph: Graph) -> R:
    """Within a lowering, analyses each graph once."""
    from torch._inductor.virtualized import V

    analyses = vars(V.graph).setdefault("fx_fusion_analyses", {})
    if (analyse, graph) not in analyses:
        analyses[analyse, graph] = analyse(graph)
    return analyses[analyse, graph]


def lower_call(node: Node, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    op: Any = node.target
    if op.namespace != "fx_fusion":
        return stock(*args, **kwargs)
    is_a_kernel = op._opname in OPS
    return _call(op, *(_laid_out(node, args) if is_a_kernel else args), **kwargs)


def lower_twin(
    node: Node, twin: OpOverload, written: Sequence[int], args: Any, kwargs: Any
) -> list[Any]:
    """Calls `twin` in place of `node`, and gives what it wrote and then what it returned."""
    from torch._inductor import ir

    args = _laid_out(node, args, exactly=torch.Tag.flexible_layout not in twin.tags)
    returned = _call(twin, *args, **kwargs)
    results = tree_leaves([[args[at] for at in written], returned if twin._schema.returns else []])
    boxes = [_boxed(x) for x in results if x is not None]
    # If a later write wanted other strides where a size is 1, torch 2.11 would fail to schedule it.
    pairs = zip(boxes, tree_leaves(node.meta["val"]), strict=True)
    return [ir.try_match_insignificant_strides(x, _expressions(fake.stride())) for x, fake in pairs]


def with_no_gaps(x: Any, order: Sequence[int]) -> Any:
    """`order` lists the dimensions from the innermost. It copies only if `x` lies otherwise."""
    from torch._inductor import ir

    return ir.ExternKernel.require_exact_strides(
        x, ir.FlexibleLayout.fill_ordered(x.get_size(), order)
    )


def order_of(x: Any) -> list[int]:
    """Its dimensions from the innermost in memory. One that is broadcast counts as outermost."""
    from torch._inductor.virtualized import V

    steps = list(map(V.graph.sizevars.optimization_hint, x.get_stride()))
    return sorted(range(len(steps)), key=lambda dim: (steps[dim] == 0, steps[dim], -dim))


def _call(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Lowers `op` to what it would launch, or else to a call through the dispatcher."""
    from fx_fusion._torch import launches, matmuls

    if op.namespace == "fx_fusion" and not kwargs and _may_bypass_dispatcher(op, args):
        if op._opname in OPS:
            return launches.lower(op, *args)
        if op in SUMS and (result := matmuls.lower(op, *args)) is not NotImplemented:
            return result
    return _dispatch(op, *args, **kwargs)


def _may_bypass_dispatcher(op: OpOverload, args: Any) -> bool:
    """Only in Inductor's own Python wrapper, as that is the language of our lines."""
    from torch._inductor import config, ir
    from torch._inductor.codegen.common import get_wrapper_codegen_for_device
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

    first: Any = next(each for each in tree_leaves(args) if isinstance(each, ir.IRNode))
    device = first.get_device().type
    # A subgraph learns of its parent's FX wrapper only after it is lowered.
    is_python = not (V.graph.cpp_wrapper or V.graph.fx_wrapper or config.fx_wrapper)
    # Inductor keeps only dispatcher calls out of a CUDA graph by name.
    is_kept_out = any(each.startswith(op.name()) for each in config.custom_should_partition_ops)
    return (
        device in _DIRECT_DEVICES
        and is_python
        and get_wrapper_codegen_for_device(device) is PythonWrapperCodegen
        and not is_kept_out
    )


def _dispatch(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    from torch._inductor import ir
    from torch._inductor.lowering import fallback_handler
    from torch._inductor.virtualized import V

    before = len(V.graph.operations)
    results = fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    added: Any = V.graph.operations[before:]
    (kernel,) = (each for each in added if getattr(each, "op_overload", None) is op)
    if op.namespace == "fx_fusion":
        # Our results are new tensors, but are taken for unaligned if any argument is.
        for each in (kernel, *(each for each in added if isinstance(each, ir.MultiOutput))):
            V.graph.unaligned_buffers.discard(each.get_name())
    is_cpp = V.graph.cpp_wrapper and not V.graph.aot_mode
    if is_cpp and isinstance(results, list) and torch.__version__ < "2.14":
        kernel.outputs = [*kernel.outputs, None]  # or it takes a list of one for a tensor
    return results


def _laid_out(node: Node, args: Any, *, exactly: bool = False) -> Any:
    """Inductor may lay out a new input with its last dimension strided."""
    from torch._inductor import ir

    def lay_out(source: Any, x: Any) -> Any:
        fake = source.meta["val"] if isinstance(source, Node) else None
        if not isinstance(fake, torch.Tensor):
            return x
        if exactly:
            return ir.ExternKernel.require_exact_strides(x, _expressions(fake.stride()))
        x = ir.ExternKernel.realize_input(x)
        if fake.dim() == 0 or _expressions(fake.stride())[-1] != 1 or x.get_size()[-1] == 1:
            return x
        is_open = isinstance(x.get_layout(), ir.FlexibleLayout)
        return ir.ExternKernel.require_contiguous(x) if is_open or x.get_stride()[-1] != 1 else x

    return tuple(
        tree_map(lay_out, _plain(source), _plain(x))
        for source, x in zip(node.args, args, strict=True)
    )


def _boxed(x: Any) -> Any:
    from torch._inductor import ir

    return x if isinstance(x, ir.TensorBox) else ir.TensorBox(x)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value


def _expressions(sizes: Sequence[Any]) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]
