"""Times library calls on the user's card, once for each case, where only that shows what pays."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fx_fusion import _sources
from fx_fusion._runtime import disk_cache
from fx_fusion._torch import inductor
from fx_fusion._torch.graphs import on_real_tensors

# Is given `draw(*shape)` and the case. It yields the calls that are to be compared.
Trial = Callable[..., Any]
_HEAD_START = 2_000_000  # cycles, about a millisecond


class Untimed(Exception):
    """Says why there is no timing, as a reason to decline."""

    def __str__(self) -> str:
        return f"on this card it must be timed first, {self.args[0]}"


def card_of(device: torch.device) -> str | None:
    """None if there is no GPU to time, as in a report from the CPU."""
    is_real = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_name(device) if is_real else None


def times(
    trial: Trial, device: torch.device, dtype: torch.dtype, shapes: Any, *options: Any
) -> Sequence[float]:
    """Of the calls of `trial(draw, shapes, *options)`. A size of 0 is one that depends on data."""
    if inductor.config.deterministic or torch.are_deterministic_algorithms_enabled():
        raise Untimed("which deterministic mode rules out")
    if not all(inductor.tree_leaves(shapes)):
        raise Untimed("and its sizes depend on data")
    try:
        return _kept(
            disk_cache.directory(), card_of(device), trial, device, dtype, shapes, *options
        )
    except torch.OutOfMemoryError:
        raise Untimed("and there was no memory for that") from None


def queued_ahead(call: Callable[[], Any]) -> Callable[[], None]:
    """For a call of many short launches, which a busy host would hold up.

    Every other time, the card waits behind it, while the host queues the one whose time will count.
    """
    waits = itertools.cycle((_HEAD_START, 0))

    def run() -> None:
        call()
        if cycles := next(waits):
            inductor.hold_up_gpu(cycles)

    return run


@functools.cache  # so that a process holds to one verdict, even if the folder cannot be written
def _kept(folder: Path, card: str, trial: Trial, device: torch.device, *case: Any) -> list[float]:
    libraries = torch.__version__, torch.backends.cudnn.version(), _sources.digest()
    key = f"{trial.__module__}.{trial.__name__} {card} {libraries} {case}"
    return json.loads(disk_cache.get(key, lambda: str(_measure(trial, device, *case)).encode()))


def _measure(trial: Trial, device: torch.device, dtype: torch.dtype, *case: Any) -> list[float]:
    with on_real_tensors(), torch.cuda.device(device):
        generator = torch.Generator(device)  # the user's random numbers must not change

        def draw(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        return [float(inductor.time_on_gpu(call)) for call in trial(draw, *case)]
