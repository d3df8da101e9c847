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
from fx_fusion._compare.results import copies, joint_distance, largest_distance
from fx_fusion._compare.snapshot import Snapshot
from fx_fusion._compare.timing import Timing, Turn, time_in_turns
from fx_fusion._compare.training import Step, Trained
from fx_fusion._compiler import passes
from fx_fusion._compiler.backend import backend as our_backend
from fx_fusion._config import config
from fx_fusion._torch import dry_run, inductor, regions, wrappers
from fx_fusion._torch.work import Work

Backend = Callable[[GraphModule, Sequence[Any]], Any]


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Prints and returns how `model(*args, **kwargs)` fares under stock Inductor and fx_fusion.

    It runs without gradients, and each call starts from the state that you pass in. The model,
    its inputs, torch's random numbers and your compiled code end as they were. On the CPU it
    checks the values, and times nothing.
    """
    return compare_backends(_backends(), model, args, kwargs)


def compare_training(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """As `compare`, for a forward and a backward. It also reports the gradients' accuracy.

    If the first result has no dimensions, it is the loss. Otherwise each result gets a fixed random
    gradient. No weight and no `.grad` changes.
    """

    def as_leaf(x: Tensor) -> Tensor:
        return x if x.is_leaf else x.detach().requires_grad_()

    args, kwargs = inductor.tree_map_only(Tensor, as_leaf, (args, kwargs))
    return compare_backends(_backends(), model, args, kwargs, trains=True)


def _backends() -> dict[str, Backend]:
    return {"inductor": stock_inductor, "fx_fusion": our_backend}


def stock_inductor(module: GraphModule, inputs: Sequence[Any]) -> Any:
    """Stock, even if `config.enabled` is set."""
    return wrappers.compile_graph(module, inputs, passes.without_ours({}))


def compare_backends(
    backends: Mapping[str, Backend],
    model: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    trains: bool = False,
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
        step = Step(given.tensors) if trains else None
        if step:
            stack.enter_context(step.with_no_gradients_before())

        def run(call: Callable[..., Any]) -> Trained:
            forward = partial(call, *args, **kwargs)
            return step(forward) if step else Trained(forward(), [])

        comparison = _compare(backends, model, run, given, device)
    print(comparison)
    return comparison


def _compare(
    backends: Mapping[str, Backend],
    model: Callable[..., Any],
    run: Callable[[Any], Trained],
    given: Snapshot,
    device: torch.device,
) -> Comparison:
    on_gpu = device.type == "cuda"
    model, blocks = regions.unwrapped(model), regions.repeated_blocks(given.modules)

    _progress("running eagerly")
    with (
        regions.uncompiled(given.modules),
        torch.compiler.set_stance("force_eager"),
        Work() as eager,
    ):
        want = _copied(run(model))
    is_stateful = given.restore()
    if on_gpu:  # a process's first compilation is slower, which would count against one backend
        dry_run.compile_apart(_warm_up, stock_inductor)(torch.ones(8, 8, device=device))

    @contextlib.contextmanager
    def turn(compiled: regions.Compiled) -> Iterator[Callable[[], Any]]:
        with regions.uncompiled(given.modules), compiled.installed() as call:
            yield partial(run, call)
        if is_stateful:
            given.restore()

    turns: list[Turn] = []
    columns, work = [], Work()
    for name, backend in backends.items():
        _progress(f"compiling with {name}")
        turns.append(partial(turn, regions.Compiled(model, blocks, _counted(backend, work))))
        columns.append(_first_call(name, turns[-1], want, device.type))
        given.restore()
    del want
    with turns[-1]() as once_more, work:
        once_more()
    given.restore()

    timings: Sequence[Timing | None] = [None] * len(turns)
    if on_gpu:
        _progress("timing")
        timings = time_in_turns(turns, device.type, can_repeat=not is_stateful)
    pairs = zip(columns, timings, strict=True)
    stock, ours = (dataclasses.replace(column, timing=timing) for column, timing in pairs)
    name = torch.cuda.get_device_name(device) if on_gpu else "CPU"
    # On a GPU our kernels bypass the dispatcher, and the profile tells.
    has_fused = on_gpu or work.has_seen_our_ops
    return Comparison(name, len(blocks), stock, ours, work.share_of(eager.outside), has_fused)


def _counted(backend: Backend, work: Work) -> Backend:
    return lambda module, inputs: work.graph(backend(module, inputs))


def _first_call(name: str, turn: Turn, want: Trained, device: str) -> Column:
    got: list[Trained] = []
    with turn() as run:
        seconds = clocks.seconds(lambda: got.append(_copied(run())), device)
    ((results, gradients),) = got
    of_gradients = joint_distance(gradients, want.gradients)
    return Column(name, seconds, largest_distance(results, want.results), None, of_gradients)


def _copied(trained: Trained) -> Trained:
    gradients = [torch.zeros(()) if each is None else each.cpu() for each in trained.gradients]
    return Trained(copies(trained.results), gradients)


def _device_of(tensors: Sequence[Tensor]) -> torch.device:
    """An offloaded model has only its inputs on the GPU."""
    devices = sorted({each.device for each in tensors}, key=str)
    if gpus := [each for each in devices if each.type == "cuda"]:
        return gpus[0]
    if devices == [torch.device("cpu")]:
        return devices[0]
    got = ", ".join(map(str, devices)) or "no tensor"
    raise ValueError(f"model: expected it and its inputs on a CUDA device or the CPU, got {got}")


def _warm_up(x: Tensor) -> Tensor:
    return (x + x).sin()


def _progress(step: str) -> None:
    print(f"fx_fusion.compare: {step}", file=sys.stderr, flush=True)
