"""Clocks and checks. On the CPU they stand in by wall clock, only to exercise the code."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fx_fusion._compare.clocks import Kernel, profiled
from fx_fusion._compare.clocks import any_ours as any_ours
from fx_fusion._compare.clocks import host_us as host_us
from fx_fusion._compare.clocks import peak_mib as peak_mib
from fx_fusion._compare.clocks import seconds as seconds
from fx_fusion._compare.clocks import synchronize as synchronize

Timer = Callable[[], float]  # takes one sample
MOST_COPIES = 128  # so the smallest inputs do stay in L2
FEWEST_CALLS = 8  # in a graph, to hide the gap between two replays
CYCLES_IN_A_MICROSECOND = 2000  # or fewer, which only makes a wait longer


def medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Alternates the timers, because a card slows down as it warms."""
    samples = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in timers}


def turns(timers: Mapping[str, Timer], rounds: int) -> list[dict[str, float]]:
    """A sample of each timer for each round, in shuffled order."""
    shuffle = random.Random(0).sample
    orders = (shuffle(list(timers), len(timers)) for _ in range(rounds))
    return [{name: timers[name]() for name in order} for order in orders]


def interleaved(
    runs: Mapping[str, Callable[[], Any]], device: str, rounds: int, head_start_us: float
) -> dict[str, float]:
    """Median µs of each run on the GPU alone, which spins while the host queues the call.

    They take turns, so all meet the same clock speed.
    """
    if device != "cuda":
        timers = {name: partial(seconds, run, device) for name, run in runs.items()}
        return {name: 1e6 * took for name, took in medians(timers, 1).items()}
    shuffle = random.Random(0).sample  # so that none always follows the same other
    marks: dict[str, list[Any]] = {name: [] for name in runs}
    for name in (name for _ in range(rounds) for name in shuffle(list(runs), len(runs))):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(head_start_us * CYCLES_IN_A_MICROSECOND))
        start.record()
        runs[name]()
        end.record()
        marks[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in marks.items()
    }


def replay(fn: Callable[..., Any], inputs: Sequence[Tensor], moved: int, device: str) -> Timer:
    """µs a call in a CUDA graph, over inputs and outputs that have left L2 when next used."""
    cache = torch.cuda.get_device_properties().L2_cache_size if device == "cuda" else 0
    copies = min(max(2, math.ceil(4 * cache / moved)), MOST_COPIES)
    calls = copies * math.ceil(FEWEST_CALLS / copies)
    sets = [[tensor.clone() for tensor in inputs] for _ in range(copies)]
    outputs = [None] * copies  # held, or the allocator would hand every call the same buffer

    def run() -> None:
        for call in range(calls):
            outputs[call % copies] = fn(*sets[call % copies])

    if device != "cuda":
        return lambda: 1e6 * seconds(run, device) / calls
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        fn(*sets[0])  # libraries set up for each stream, which must not be captured
    with torch.cuda.graph(graph, stream=stream):
        run()
    return partial(_replay_once, graph, calls, keep_alive=(sets, outputs))


def _replay_once(graph: torch.cuda.CUDAGraph, calls: int, keep_alive: object) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the card busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / calls


def roof(device: str) -> tuple[Timer, int]:
    """A streaming kernel, and its bytes. A `copy_` is slower in a graph, and would flatter us."""
    x = torch.randn(2**27 if device == "cuda" else 2**12, dtype=torch.bfloat16, device=device)
    moved = 2 * x.nbytes
    return replay(lambda x, y: torch.neg(x, out=y), (x, x), moved, device), moved


def kernels(run: Callable[[], Any], device: str, repeats: int = 1) -> list[Kernel]:
    """The kernels, copies and memsets of one call, the longest first."""
    run()
    return profiled(run, device, repeats)


def errors(got: Any, want: Any) -> Tensor:
    """The relative L2 error of each result."""
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return torch.stack([(b - a.reshape(b.shape)).norm() / b.norm() for a, b in pairs])


def error(got: Any, want: Any) -> float:
    """The largest of them. NaN if any is."""
    return errors(got, want).max().item()
