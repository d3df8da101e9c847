"""What one call costs. `device` is a device type, and the CPU stands in only for tests."""

import re
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

# The first match wins. Inductor names its kernels after their neighbours, attention included.
# A matmul with a GELU epilogue is a matmul, and so is a convolution.
KINDS = {
    "glue": re.compile(r"^triton_(poi|red|per|for)|fx_fusion(?!_attention)"),
    "attention": re.compile(r"flash|fmha|sdpa|attention", re.I),
    "matmul": re.compile(
        r"nvjet|gemm|gemv|cublas|cutlass|xmma|splitK|int8pack|^triton_tem|fprop|dgrad|convolve",
        re.I,
    ),
}


class Kernel(NamedTuple):
    us: float  # of all its launches in one call
    launches: int
    name: str


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in KINDS.items() if pattern.search(kernel)), "glue")


def any_ours(found: Sequence[Kernel]) -> bool:
    # Not a search: Inductor may name a kernel of its own after a neighbouring op.
    return any(kernel.name.startswith("fx_fusion") for kernel in found)


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds(run: Callable[[], Any], device: str) -> float:
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def host_us(run: Callable[[], Any], device: str, rounds: int) -> float:
    """The least time to queue one call. Where it passes the GPU's time, the host sets the pace."""
    samples = []
    for _ in range(rounds):
        synchronize(device)
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return 1e6 * min(samples)


def profiled(run: Callable[[], Any], device: str, repeats: int = 1) -> list[Kernel]:
    """The kernels, copies and memsets of one call, the longest first."""
    on_gpu = device == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    synchronize(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
        with profile(activities=[activity]) as trace:
            for _ in range(repeats):
                run()
            synchronize(device)
    times: dict[str, list[float]] = defaultdict(list)
    for event, us in (gpu_times if on_gpu else _cpu_times)(trace.events()):
        times[event.name].append(us)
    found = (
        Kernel(round(sum(each) / repeats, 2), round(len(each) / repeats), name)
        for name, each in times.items()
    )
    return sorted(found, reverse=True)


def gpu_times(events: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    """A kernel that is launched early waits for the one before it. That time counts once."""
    ends: dict[tuple[int, int], float] = defaultdict(float)
    for event in sorted(events, key=lambda each: each.time_range.start):
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            stream, span = (event.device_index, event.device_resource_id), event.time_range
            start = max(span.start, ends[stream])
            ends[stream] = max(span.end, start)
            yield event, ends[stream] - start


def _cpu_times(events: Iterable[Any]) -> Iterator[tuple[Any, float]]:
    return ((event, event.self_cpu_time_total) for event in events)


def peak_mib(run: Callable[[], Any], device: str) -> float | None:
    """What a call asks for at most, its results included.

    The allocator may hand out up to 1 MiB more for a tensor, depending on what ran before.
    """
    if device != "cuda":
        return None
    resident = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    run()
    return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - resident) / 2**20
