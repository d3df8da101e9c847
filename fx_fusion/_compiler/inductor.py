"""Every private API of Dynamo and Inductor that the compiler uses.

Inductor takes seconds to import, so its heavy modules are imported where they are needed.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
import torch._inductor.config as config
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["CustomGraphPass", "OpOverload", "OpOverloadPacket", "config", "tree_leaves"]


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None, options: Mapping[str, Any]
) -> Any:
    """What `backend="inductor"` does, with its checks of `mode` and `options`."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None)(module, inputs)


def overload_of(op: Any) -> Any:
    """The op behind a `torch.library.custom_op`, or else `op` itself."""
    return getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def run_fake(target: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `target` on fake tensors, with each node's value in place of the node."""
    from torch._inductor.virtualized import V

    args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    mode = torch._guards.detect_fake_mode(tree_leaves((args, kwargs))) or V.fake_mode
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage()._cdata == second.untyped_storage()._cdata


def sympy_to_python(expression: Any) -> Callable[..., Any]:
    """The function of ints that the root of a size expression stands for."""
    from torch.utils._sympy import functions
    from torch.utils._sympy.interp import handlers

    name = handlers()[expression.func]
    renamed = {"minimum": torch.sym_min, "maximum": torch.sym_max, "pow_by_natural": operator.pow}
    if isinstance(expression, functions.Mod | functions.PythonMod):
        return operator.mod
    return renamed.get(name) or getattr(operator, name)


@functools.cache
def keep_channels_adjacent(op: OpOverload) -> None:
    """Stops Inductor from laying out a new input of `op` with its last dimension strided."""
    from torch._inductor.lowering import add_layout_constraint, make_fallback

    make_fallback(op, warn=False)
    add_layout_constraint(op, lambda node, *args, **kwargs: (_laid_out(node, args), kwargs))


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


@functools.cache
def in_place_target(
    twin: OpOverload, written: tuple[int, ...], is_list: bool
) -> Callable[..., Any]:
    """A graph node's target that calls `twin` and yields what it wrote, then what it returned.

    Later nodes keep depending on the call through its results, so no pass can reorder them.
    """
    from torch._inductor import ir
    from torch._inductor.lowering import fallback_handler
    from torch._inductor.virtualized import V

    def results(args: Sequence[Any], returned: Any) -> Any:
        found = [*tree_leaves([args[at] for at in written]), *tree_leaves(returned)]
        found = [each for each in found if each is not None]
        return found if is_list else found[0]

    def lower(*args: Any, **kwargs: Any) -> Any:
        exactly = torch.Tag.flexible_layout not in twin.tags
        args = _laid_out(V.graph.current_node, args, exactly=exactly)
        returned = fallback_handler(twin, add_to_fallback_set=False)(*args, **kwargs)
        boxed = lambda x: x if isinstance(x, ir.TensorBox) else ir.TensorBox(x)  # noqa: E731
        return tree_map(boxed, results(args, returned if twin._schema.returns else None))

    def infer(*args: Any, **kwargs: Any) -> Any:
        return results(args, twin(*args, **kwargs) if twin._schema.returns else None)

    lower.__name__ = lower.__qualname__ = twin._opname
    vars(lower).update(_inductor_lowering_function=True, twin=twin, infer=infer)
    vars(lower).update(_inductor_lowering_output_metadata_fn=infer)
    return lower


class _PassesDone(BaseException):
    """Leaves `compile_fx`, which would wrap an ordinary exception, before it generates code."""


def run_passes_only(module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Takes a graph through Inductor as far as its last post-grad pass, past all caches."""
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    def passes(graph: GraphModule, inputs: Sequence[Any], **context: Any) -> Any:
        compile_fx.view_to_reshape(graph)
        with enable_python_dispatcher(), torch.no_grad():
            mode = compile_fx.fake_tensor_prop(graph, inputs)
            with V.set_fake_mode(mode):
                compile_fx._recursive_post_grad_passes(graph, context.get("is_inference", False))
        raise _PassesDone

    patches = {**options, "fx_graph_cache": False, "shape_padding": False}
    no_cache = torch._functorch.config.patch(enable_autograd_cache=False)
    with no_cache, contextlib.suppress(_PassesDone):
        compile_fx.compile_fx(module, inputs, inner_compile=passes, config_patches=patches)


@contextlib.contextmanager
def throwaway_compilation() -> Iterator[None]:
    """Keeps what Dynamo compiles inside from counting against the user's recompile limit."""
    from torch._dynamo.convert_frame import register_bytecode_hook

    compiled: list[CodeType] = []
    hook = register_bytecode_hook(lambda code, _: compiled.append(code))
    limits = {"recompile_limit": 256, "automatic_dynamic_shapes": False}
    try:
        with torch._dynamo.config.patch(limits):
            yield
    finally:
        hook.remove()
        for code in compiled:
            torch._C._dynamo.eval_frame.reset_code(code)
