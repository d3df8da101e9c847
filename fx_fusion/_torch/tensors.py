"""What the ops need of tensors, streams and the dispatcher."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from fx_fusion import _sources

P = ParamSpec("P")
R = TypeVar("R")


def raw_stream_getter() -> Callable[[int], int]:
    """From a device to its current stream. A torch without CUDA lacks it."""
    return torch._C._cuda_getCurrentRawStream


def empty_on_gpu(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> Tensor:
    """Skips the dispatcher where it can, as Inductor's code does."""
    if device != torch._C._cuda_getDevice():
        return torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", device))
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cuda(shape, strides, dtype)


def reinterpret(
    base: Tensor, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> Tensor:
    """A view as Inductor's code makes it: `offset` counts from where `base` starts."""
    guards: Any = torch._C._dynamo.guards
    view = guards._reinterpret_tensor(base, shape, strides, offset)
    return view if view.dtype == dtype else view.view(dtype)


def below_autograd(op: Any, keys: Any, *args: Any) -> Any:
    """Goes on with a call that reached the op's autograd kernel with these dispatch keys."""
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def any_has_a_tangent(tensors: Sequence[Tensor]) -> bool:
    is_on = forward_ad._current_level >= 0
    return is_on and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


# In C, as a call of a Python function costs a launch most of a microsecond.
is_profiling = functools.partial(getattr, profiler, "_is_profiler_enabled")


def is_a_view(x: Tensor) -> bool:
    return x._is_view()


def profile_event(name: str) -> AbstractContextManager[None]:
    """Shows in a profile as an op would, with the kernels that start inside it."""
    return torch._C._profiler._RecordFunctionFast(name)


def layout_matcher(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tests as many tensors for these shapes, strides, dtypes and devices. It may miss a match."""
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def addmm_tanh_gelu(bias: Tensor, x: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """One cuBLASLt call. For CUDA tensors only: on the CPU this is the exact GELU."""
    return torch._addmm_activation(bias, x, weight, use_gelu=True, **options)


def in_graph(function: Callable[P, R]) -> Callable[P, R]:
    """`allow_in_graph`, which alone would turn the AOT cache off for the graph."""
    name = f"{function.__module__}.{function.__name__}"

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch._guards.TracingContext.try_get():  # only now, so that importing changes no key
            torch._inductor.config.unsafe_marked_cacheable_functions[name] = _sources.digest()
        return function(*args, **kwargs)

    return torch.compiler.allow_in_graph(call)
