"""Compiles a model with two backends, checks both against eager, and times them."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fx_fusion._compare import clocks
from fx_fusion._compare.comparison import Column, Comparison
from fx_fusion._compare.snapshot import Snapshot
from fx_fusion._compare.timing import Timing, Turn, time_in_turns
from fx_fusion._compiler import passes
from fx_fusion._compiler.backend import backend as our_backend
from fx_fusion._config import config
from fx_fusion._torch import dry_run, inductor, regions, wrappers

Backend = Callable[[GraphModule, Sequence[Any]], Any]


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Prints and returns how `model(*args, **kwargs)` fares under stock Inductor and fx_fusion.

    It runs without gradients, and each call starts from the state that you pass in. The model,
    its inputs, torch's random numbers and your compiled code end as they were. On the CPU it
    checks the values, and times nothing.
    """
    return compare_backends(
        {"inductor": stock_inductor, "fx_fusion": our_backend}, model, args, kwargs
    )


def stock_inductor(module: GraphModule, inputs: Sequence[Any]) -> Any:
    """Stock, even if `config.enabled` is set."""
    return wrappers.compile_graph(module, inputs, passes.without_ours({}))


def compare_backends(
    backends: Mapping[str, Backend], model: Callable[..., Any], args: Any, kwargs: Any
) -> Comparison:
    """The first of the two `backends` is the one to beat."""
    if not callable(model):
        raise TypeError(f"model: expected a module or a function, got {type(model).__name__}")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        given = Snapshot(model, args, kwargs)
        device = _device_of(given.tensors)
        stack.callback(given.restore)
        stack.enter_context(dry_run.leaving_no_trace())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        else:
            stack.enter_context(config.patch(devices=(*config.devices, "cpu")))
        comparison = _compare(backends, model, args, kwargs, given, device)
    print(comparison)
    return comparison


def _compare(
    backends: Mapping[str, Backend],
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    given: Snapshot,
    device: torch.device,
) -> Comparison:
    on_gpu = device.type == "cuda"
    model, blocks = regions.unwrapped(model), regions.repeated_blocks(given.modules)

    _progress("running eagerly")
    with regions.uncompiled(given.modules), torch.compiler.set_stance("force_eager"):
        want = _copies(model(*args, **kwargs))
    is_stateful = given.restore()
    if on_gpu:  # a process's first compilation is slower, which would count against one backend
        dry_run.compile_apart(_warm_up, stock_inductor)(torch.ones(8, 8, device=device))

    @contextlib.contextmanager
    def turn(compiled: regions.Compiled) -> Iterator[Callable[[], Any]]:
        with regions.uncompiled(given.modules), compiled.installed() as call:
            yield partial(call, *args, **kwargs)
        if is_stateful:
            given.restore()

    turns: list[Turn] = []
    columns = []
    for name, backend in backends.items():
        _progress(f"compiling with {name}")
        turns.append(partial(turn, regions.Compiled(model, blocks, backend)))
        columns.append(_first_call(name, turns[-1], want, device.type))
        given.restore()
    del want

    timings: Sequence[Timing | None] = [None] * len(turns)
    if on_gpu:
        _progress("timing")
        timings = time_in_turns(turns, device.type, can_repeat=not is_stateful)
    pairs = zip(columns, timings, strict=True)
    stock, ours = (dataclasses.replace(column, timing=timing) for column, timing in pairs)
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    return Comparison(name, len(blocks), stock, ours)


def _first_call(name: str, turn: Turn, want: Sequence[Tensor], device: str) -> Column:
    got: list[Tensor] = []
    with turn() as run:
        seconds = clocks.seconds(lambda: got.extend(_copies(run())), device)
    return Column(name, seconds, _distance(got, want), None)


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    """An offloaded model has only its inputs on the GPU."""
    devices = sorted({each.device for each in tensors}, key=str)
    if gpus := [each for each in devices if each.type == "cuda"]:
        return gpus[0]
    if devices == [torch.device("cpu")]:
        return devices[0]
    got = ", ".join(map(str, devices)) or "no tensor"
    raise ValueError(f"model: expected it and its inputs on a CUDA device or the CPU, got {got}")


def _copies(result: Any) -> list[Tensor]:
    """A result may be a view of the state that is about to be put back."""
    found = []
    for leaf in inductor.tree_leaves(result):
        if isinstance(leaf, Tensor):
            found.append(leaf.to("cpu", copy=True))
        elif dataclasses.is_dataclass(leaf):
            found += _copies([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
    return found


def _distance(got: Sequence[Tensor], want: Sequence[Tensor]) -> float | None:
    """The largest relative L2 error of any result. Equal infinities, as in a mask, are no error."""
    errors = []
    for pair in zip(got, want, strict=True):
        a, b = (each if each.is_complex() else each.double() for each in pair)
        error = torch.where(a == b, 0, a - b).norm()
        errors.append(error / torch.where(b.isfinite(), b, 0).norm() if error != 0 else error)
    return torch.stack(errors).max().item() if errors else None


def _warm_up(x: Tensor) -> Tensor:
    return (x + x).sin()


def _progress(step: str) -> None:
    print(f"fx_fusion.compare: {step}", file=sys.stderr, flush=True)
