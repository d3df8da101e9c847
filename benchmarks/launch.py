"""Host time of one launch from generated code: the slope between a short chain and a long one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure, variants
from benchmarks.case import Row, Settings, Steps

LAUNCHES = ("launch_static", "launch_dynamic")
CHAINS, TINY_CHAINS = (4, 68), (2, 4)
ROUNDS, CALLS = 9, 30
TOKENS, WIDTH = 8, 256


def _ours(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    import fx_fusion

    return fx_fusion.ops.adaln(x, scale, shift)


def _triton(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """A kernel with the same tensors. Stored and read backwards, it cannot join the next."""
    return torch.ops._inductor_test.realize(x.flip(0) * scale + shift)


def _chain(link: Callable[..., Tensor], length: int, x: Tensor, *operands: Tensor) -> Tensor:
    for _ in range(length):
        x = link(x, *operands)
    return x


def _build(variant: str, length: int, device: str, dynamic: bool) -> Callable[[], Any]:
    import torch._inductor.test_operators  # defines `realize`

    shapes = ((TOKENS, WIDTH), (WIDTH,), (WIDTH,))
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    arguments = (_ours if variant == "ours" else _triton, length, *inputs)
    return partial(variants.build(_chain, variant, device, *arguments), *arguments)


def _slope(runs: list[Callable[[], Any]], lengths: tuple[int, int], device: str) -> float:
    short, long = (measure.host_us(run, device, CALLS) for run in runs)
    return (long - short) / (lengths[1] - lengths[0])


def steps(name: str, settings: Settings) -> Steps:
    device, lengths = settings.device, TINY_CHAINS if settings.tiny else CHAINS
    rows: dict[str, Row] = {}
    chains = {}
    for variant in settings.pick(("inductor", "ours")):
        with variants.attempt(rows, variant):
            chains[variant] = [_build(variant, n, device, "dynamic" in name) for n in lengths]
    yield None

    timers = {variant: partial(_slope, runs, lengths, device) for variant, runs in chains.items()}
    for variant, us in measure.medians(timers, ROUNDS).items():
        rows[variant]["host_us"] = us
    for variant, (_, long) in chains.items():  # last, because the profiler leaves launches slower
        found = measure.kernels(long, device)
        rows[variant]["fused"] = measure.any_ours(found)
        rows[variant]["launches"] = sum(each.launches for each in found)  # one for each link
    yield rows
