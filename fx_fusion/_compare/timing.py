"""Times two ways to run a model, in turns, because a card slows down as it warms."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from fx_fusion._compare import clocks

# On entry the model is as the user gave it, and the result calls it.
Turn = Callable[[], AbstractContextManager[Callable[[], Any]]]

_SAMPLE_SECONDS = 0.05  # of calls back to back, which hides the wait for the first launch
_BUDGET_SECONDS = 6
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 24
_OTHER_ROUNDS = 3  # for the host's time and the profile


@dataclass(frozen=True)
class Timing:
    samples_ms: tuple[float, ...]  # by wall clock, one for each round
    kernels: Sequence[clocks.Kernel]
    host_ms: float
    peak_mib: float | None


def time_in_turns(turns: Sequence[Turn], device: str, can_repeat: bool) -> list[Timing]:
    """`can_repeat` says that a call changes nothing, so that another may follow it at once."""

    def rounds(count: int, measure: Callable[[Callable[[], Any]], Any]) -> list[list[Any]]:
        results: list[list[Any]] = [[] for _ in turns]
        for index in _alternating(len(turns), count):
            with turns[index]() as run:
                results[index].append(measure(run))
        return results

    once = max(map(min, rounds(2, lambda run: clocks.seconds(run, device))))
    calls = math.ceil(_SAMPLE_SECONDS / once) if can_repeat else 1

    def sample_ms(run: Callable[[], Any]) -> float:
        def several() -> None:
            for _ in range(calls):
                run()

        return 1e3 * clocks.seconds(several, device) / calls

    affordable = 2 * round(_BUDGET_SECONDS / (2 * len(turns) * calls * once))
    samples = rounds(min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS), sample_ms)
    hosts = rounds(_OTHER_ROUNDS, lambda run: clocks.host_us(run, device, min(calls, 5)))
    peaks = rounds(1, lambda run: clocks.peak_mib(run, device))
    # Last, as launches are slower once the profiler has been on.
    profiles = rounds(_OTHER_ROUNDS, lambda run: clocks.profiled(run, device, min(calls, 3)))
    return [
        Timing(tuple(times), _median_profile(kernels), min(host) / 1e3, peak)
        for times, kernels, host, (peak,) in zip(samples, profiles, hosts, peaks, strict=True)
    ]


def _alternating(count: int, rounds: int) -> Iterator[int]:
    for number in range(rounds):
        yield from range(count)[:: -1 if number % 2 else 1]


def _median_profile(profiles: Sequence[Sequence[clocks.Kernel]]) -> Sequence[clocks.Kernel]:
    totals = [sum(kernel.us for kernel in each) for each in profiles]
    return profiles[totals.index(statistics.median_high(totals))]
