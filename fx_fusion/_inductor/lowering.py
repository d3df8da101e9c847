"""How Inductor turns our ops into code."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map

from fx_fusion._library.family import OPS
from fx_fusion._library.linear import joined_rows

_DIRECT_DEVICES = ("cuda",)


@functools.cache
def teach_lowering(op: Any) -> None:
    """Tells Inductor how to call one of our ops.

    Left to find this out, it prints all that the arguments are computed from. Deep in a model,
    that overflows the stack.
    """
    from torch._inductor import lowering

    lowering.make_fallback(op, warn=False)
    lowering.lowerings[op] = functools.partial(_call, op)
    # Or it may lay out a new input with its last dimension strided.
    lowering.add_layout_constraint(op, lambda node, *args, **kw: (_laid_out(node, args), kw))


def _call(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Lowers `op` to what it would launch, or else to a call through the dispatcher."""
    from fx_fusion._inductor import kernels, matmuls

    if op is joined_rows:
        return matmuls.lower_joined_rows(*args)
    if op.namespace == "fx_fusion" and not kwargs and _may_bypass_dispatcher(op, args):
        if op._opname in OPS:
            return kernels.lower(op, *args)
        if op in matmuls.SUMS and (result := matmuls.lower(op, *args)) is not NotImplemented:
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
    if isinstance(results, list) and V.graph.cpp_wrapper and not V.graph.aot_mode:
        kernel.outputs = [*kernel.outputs, None]  # torch 2.11 takes a list of one for a tensor
    return results


def _laid_out(node: Node, args: Any, *, exactly: bool = False) -> Any:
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


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else value


def _expressions(sizes: Sequence[Any]) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes]


def is_in_place(node: Node) -> bool:
    return hasattr(node.target, "twin")


@functools.cache
def in_place_target(twin: OpOverload, written: tuple[int, ...], is_list: bool) -> Any:
    """A graph node's target that calls `twin` and yields what it wrote, then what it returned.

    Later nodes keep depending on the call through its results, so no pass can reorder them.
    """
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    def results(args: Sequence[Any], returned: Any) -> Any:
        found = [*tree_leaves([args[at] for at in written]), *tree_leaves(returned)]
        found = [each for each in found if each is not None]
        return found if is_list else found[0]

    def boxed(x: Any) -> Any:
        return x if isinstance(x, ir.TensorBox) else ir.TensorBox(x)

    def lower(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, torch.Tensor) for each in tree_leaves(args)):
            return infer(*args, **kwargs)  # Inductor runs a subgraph again to update its strides
        exactly = torch.Tag.flexible_layout not in twin.tags
        args = _laid_out(V.graph.current_node, args, exactly=exactly)
        returned = _call(twin, *args, **kwargs)
        return tree_map(boxed, results(args, returned if twin._schema.returns else None))

    def infer(*args: Any, **kwargs: Any) -> Any:
        return results(args, twin(*args, **kwargs) if twin._schema.returns else None)

    lower.__name__ = lower.__qualname__ = twin._opname
    vars(lower).update(_inductor_lowering_function=True, twin=twin, infer=infer)
    vars(lower).update(_inductor_lowering_output_metadata_fn=infer)
    return lower
