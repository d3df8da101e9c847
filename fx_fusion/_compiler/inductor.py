"""Every private API of Dynamo and Inductor that the compiler uses.

Inductor takes seconds to import, so its heavy modules are imported where they are needed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
import torch._inductor.config as config
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import custom_graph_pass
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["GraphPass", "OpOverload", "OpOverloadPacket", "config", "tree_leaves"]

# From torch 2.13, a pass of this class is also told whether its graph is for inference.
_AWARE: Any = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", None)
GraphPass: Any = _AWARE or custom_graph_pass.CustomGraphPass


def run_pass(graph_pass: Callable[..., Any], graph: Graph, context: Mapping[str, Any]) -> None:
    """Calls a pass as Inductor would. `context` is what Inductor has told ours."""
    graph_pass(graph, **(context if _AWARE and isinstance(graph_pass, _AWARE) else {}))


def checked_options(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """What `backend="inductor"` makes of these arguments."""
    return torch._TorchCompileInductorWrapper(mode, dict(options or {}), None).config


def config_with(options: dict[str, Any]) -> dict[str, Any]:
    return torch._TorchCompileInductorWrapper(None, options, None).get_compiler_config()


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any], **naming: Any
) -> Any:
    """What `backend="inductor"` does, even while that is intercepted."""
    wrapper = torch._TorchCompileInductorWrapper(None, options, None, **naming)
    return inspect.unwrap(type(wrapper).__call__)(wrapper, module, inputs)


def for_saving(compiled: Any) -> Any:
    """In torch 2.11, `aot_compile` makes only Inductor's own results serialisable."""
    if torch.__version__ >= "2.12" or not torch._functorch.config.force_autograd_cache:
        return compiled
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    return BundledAOTAutogradSerializableCallable(compiled)


def pass_all_on_to(backend: Any) -> None:
    """torch wraps a named backend in an object that drops `config_patches` and
    `get_compiler_config`. This passes both on to `backend`, and changes nothing for any other."""
    wrapper: Any = torch._TorchCompileWrapper
    stock = wrapper.__call__

    def call(self: Any, *graph: Any, **kwargs: Any) -> Any:
        if self.compiler_fn is backend:
            return backend(*graph, **self.kwargs, **kwargs)
        return stock(self, *graph, **kwargs)

    def get_compiler_config(self: Any) -> Any:
        if self.compiler_fn is not backend:
            raise AttributeError("get_compiler_config")
        return functools.partial(backend.get_compiler_config, **self.kwargs)

    wrapper.__call__, wrapper.get_compiler_config = call, property(get_compiler_config)


def intercept(handle: Callable[..., Any]) -> None:
    """Has `backend="inductor"` call `handle(inputs, options, compile_with_options)`."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    stock = wrapper.__call__

    @functools.wraps(stock)
    def call(self: Any, module: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        def compile_with(options: dict[str, Any]) -> Any:
            amended = copy.copy(self)  # Dynamo's guards compare the original
            amended.config = options
            return stock(amended, module, inputs, **kwargs)

        patches = kwargs.pop("config_patches", None) or {}
        return handle(inputs, self.config | patches, compile_with)

    wrapper.__call__ = call


def overload_of(op: Any) -> Any:
    """The op behind a `torch.library.custom_op`, or else `op` itself."""
    return getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op


def is_erased(node: Node) -> bool:
    return node._erased


def on_real_tensors() -> contextlib.AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def time_on_gpu(run: Callable[[], Any]) -> float:
    from torch._inductor.runtime.benchmarking import benchmarker

    return benchmarker.benchmark_gpu(run)


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def run_fake(target: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `target` on fake tensors, with each node's value in place of the node."""
    from torch._inductor.virtualized import V

    args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    mode = torch._guards.detect_fake_mode(tree_leaves((args, kwargs))) or V.fake_mode
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)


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
def teach_lowering(op: Any) -> None:
    """Has Inductor call one of our ops as it is.

    Left to find this out, it prints all that the arguments are computed from. Deep in a model,
    that overflows the stack.
    """
    from torch._inductor import lowering

    lowering.make_fallback(op, warn=False)
    lowering.lowerings[op] = functools.partial(_call, op)
    # Or it may lay out a new input with its last dimension strided.
    lowering.add_layout_constraint(op, lambda node, *args, **kw: (_laid_out(node, args), kw))


def _call(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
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
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in inputs):
        patches["joint_graph_constant_folding"] = False  # it drops all work on the meta device
    no_cache = torch._functorch.config.patch(enable_autograd_cache=False)
    with no_cache, contextlib.suppress(_PassesDone):
        compile_fx.compile_fx(module, inputs, inner_compile=passes, config_patches=patches)


def run_once(backend: Callable[..., Any], function: Callable[..., Any], *args: Any) -> None:
    """Runs `function` through `backend`, and leaves the user's own compiled code as it was."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    isolation: Any = {"isolate_recompiles": True} if can_isolate else {}
    flags = {"recompile_limit": 256, "automatic_dynamic_shapes": False, "error_on_recompile": False}
    with (
        _dropping_code(),
        _forgetting_shapes(),
        torch._dynamo.config.patch(flags),
        torch.compiler.set_stance(force_backend=backend),  # for parts that are compiled already
    ):
        torch.compile(function, backend=backend, **isolation)(*args)


@contextlib.contextmanager
def _dropping_code() -> Iterator[None]:
    """Dynamo can only drop all of a function's compiled code, so ours stays beside the user's."""
    from torch._dynamo.convert_frame import register_bytecode_hook

    frames: Any = torch._C._dynamo.eval_frame
    entries = getattr(frames, "_get_total_cache_entry_count", frames._debug_get_cache_entry_list)
    ours_alone: list[CodeType] = []
    try:
        with register_bytecode_hook(lambda c, _: None if entries(c) else ours_alone.append(c)):
            yield
    finally:
        for code in ours_alone:
            frames.reset_code(code)


@contextlib.contextmanager
def _forgetting_shapes() -> Iterator[None]:
    """Dynamo makes a size dynamic once it has seen two values of it."""
    from torch._dynamo.pgo import get_code_state

    seen = get_code_state()
    before = dict(seen)
    seen.clear()
    try:
        yield
    finally:
        seen.clear()
        seen.update(before)
