"""Tracing and passes without code generation, and without a trace left behind."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule

from fx_fusion._torch import tracing


class _PassesDone(BaseException):
    """Leaves `compile_fx`, which would wrap an ordinary exception, before it generates code."""


def run_passes_only(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Mapping[str, Any],
    on_final: Callable[[GraphModule], None] = lambda module: None,
    *,
    with_backward: bool = False,
) -> None:
    """Takes a graph through Inductor as far as its last post-grad pass, past all caches.

    `on_final` is then given that graph, as Inductor would lower it, and after it the backward one.
    """
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor import compile_fx

    def passes(graph: GraphModule, inputs: Sequence[Any], **context: Any) -> Any:
        is_inference = context.get("is_inference", False)
        with after_passes(graph, inputs, is_inference):
            on_final(graph)
        if is_inference or context.get("is_backward") or not with_backward:
            raise _PassesDone
        return make_boxed_func(graph.forward)

    patches = {**options, "fx_graph_cache": False, "shape_padding": False}
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in inputs):
        patches["joint_graph_constant_folding"] = False  # it drops all work on the meta device
    flags = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    with torch._functorch.config.patch(flags), contextlib.suppress(_PassesDone):
        compile_fx.compile_fx(module, inputs, inner_compile=passes, config_patches=patches)


@contextlib.contextmanager
def after_passes(module: GraphModule, inputs: Sequence[Any], is_inference: bool) -> Iterator[None]:
    """Runs the post-grad passes on a graph from AOTAutograd, and stays in their fake mode."""
    from torch._inductor import compile_fx
    from torch._inductor.virtualized import V

    compile_fx.view_to_reshape(module)
    with enable_python_dispatcher(), torch.no_grad():
        mode = compile_fx.fake_tensor_prop(module, inputs)
        with V.set_fake_mode(mode):
            compile_fx._recursive_post_grad_passes(module, is_inference)
            yield


def run_once(backend: Callable[..., Any], function: Callable[..., Any], *args: Any) -> None:
    """Runs `function` through `backend`, and leaves the user's own compiled code as it was."""
    # The stance is for the parts that are compiled already.
    with leaving_no_trace(), torch.compiler.set_stance(force_backend=backend):
        compile_apart(function, backend)(*args)


def compile_apart(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """Where torch can, the result does not count towards the user's limit of recompiles."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    isolation: Any = {"isolate_recompiles": True} if can_isolate else {}
    return torch.compile(function, backend=backend, **isolation)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Dynamo forgets the code that it compiles and the shapes that it sees in here."""
    flags = {"recompile_limit": 256, "automatic_dynamic_shapes": False, "error_on_recompile": False}
    with _dropping_code(), _forgetting_shapes(), torch._dynamo.config.patch(flags):
        yield


@contextlib.contextmanager
def _dropping_code() -> Iterator[None]:
    """Dynamo can only drop all of a function's compiled code, so ours stays beside the user's."""
    from torch._dynamo.convert_frame import register_bytecode_hook

    frames: Any = torch._C._dynamo.eval_frame
    entries = getattr(frames, "_get_total_cache_entry_count", frames._debug_get_cache_entry_list)
    ours_alone: list[CodeType] = []

    def note(code: CodeType, *_: Any, **__: Any) -> None:
        if not entries(code):
            ours_alone.append(code)

    try:
        # A graph break can leave no code but a mark, by which Dynamo skips the function for good.
        with register_bytecode_hook(note), tracing.noting_breaks(note):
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
