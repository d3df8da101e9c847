"""The objects that `torch.compile` puts around a backend."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule


def checked_options(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """What `backend="inductor"` makes of these arguments."""
    return torch._TorchCompileInductorWrapper(mode, dict(options or {}), None).config


def compile_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    options: dict[str, Any],
    *,
    name: str | None = None,
    backward: Callable[..., Any] = lambda graph, stock: stock(graph),
) -> Any:
    """What `backend="inductor"` does. `backward` is given that graph, and what compiles one."""
    from torch._inductor import compile_fx

    def inner(graph: GraphModule, examples: Sequence[Any], **context: Any) -> Any:
        def stock(each: GraphModule) -> Any:
            return compile_fx.compile_fx_inner(each, examples, **context)

        return backward(graph, stock) if context.get("is_backward") else stock(graph)

    naming: Any = {"compile_region_name": name} if name else {}  # torch 2.11 has no names
    return compile_fx.compile_fx(module, inputs, inner, config_patches=options, **naming)


def for_saving(compiled: Any) -> Any:
    """In torch 2.11, `aot_compile` makes only Inductor's own results serialisable."""
    if torch.__version__ >= "2.12" or not torch._functorch.config.force_autograd_cache:
        return compiled
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    return BundledAOTAutogradSerializableCallable(compiled)


@contextlib.contextmanager
def intercepting(instead: Callable[..., Any], is_on: Callable[[], bool]) -> Iterator[None]:
    """Has `backend="inductor"` call `instead`, with the arguments of `compile_graph`."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    stock = wrapper.__call__

    @functools.wraps(stock)
    def call(self: Any, module: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        if not is_on():
            return stock(self, module, inputs, **kwargs)
        options = self.config | (kwargs.get("config_patches") or {})
        return instead(module, inputs, options, name=getattr(self, "name", None))

    wrapper.__call__ = call
    yield
    if wrapper.__call__ is call:  # and nobody has patched it since
        wrapper.__call__ = stock


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()
