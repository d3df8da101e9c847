"""Host time of a call at decoding size, with no CUDA graph to hide it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import measure, variants
from benchmarks.case import Row, Settings, Steps
from benchmarks.sites import SWEEP

ROUNDS, CALLS = 9, 100  # too few launches to fill the GPU's queue and block on it
HOST = ("grouped@1", "grouped@64", "adaln@1")


def _bare_op(name: str, inputs: list[Tensor], device: str, in_place: bool) -> Callable[[], Any]:
    """The `torch.ops.fx_fusion` call alone, with the arguments that the compiler gives it."""
    family = "adaln" if name.startswith("adaln") else "norm_rope"
    with mock.patch("fx_fusion._torch.lowering._DIRECT_DEVICES", ()):
        compiled = variants.build(SWEEP[name].fn, "forced", device, *inputs)
    functional = getattr(torch.ops.fx_fusion, family)
    with mock.patch.object(functional, "default", wraps=functional.default) as spy:
        compiled(*(tensor.clone() for tensor in inputs))
    op = getattr(torch.ops.fx_fusion, family + "_" * in_place).default
    return partial(op, *spy.call_args.args)


def _host_us(run: Callable[[], Any], device: str, calls: int) -> float:
    measure.synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return 1e6 * (time.perf_counter() - start) / calls


def steps(name: str, settings: Settings) -> Steps:
    device, site = settings.device, SWEEP[name]
    inputs = site.inputs(device)
    rows: dict[str, Row] = {}
    runs: dict[str, Callable[[], Any]] = {}
    for variant in settings.pick(("inductor", "ours", "op", "op_in_place"), ("eager",)):
        with variants.attempt(rows, variant):
            if variant.startswith("op"):
                runs[variant] = _bare_op(name, inputs, device, in_place=variant == "op_in_place")
            else:
                runs[variant] = partial(variants.build(site.fn, variant, device, *inputs), *inputs)
    yield None

    runs = variants.warmed_up(runs, rows)
    calls = 1 if settings.tiny else CALLS
    timers = {variant: partial(_host_us, run, device, calls) for variant, run in runs.items()}
    for variant, us in measure.medians(timers, ROUNDS).items():
        rows[variant]["host_us"] = us
    for variant, run in runs.items():  # last, because the profiler leaves launches slower
        rows[variant]["fused"] = measure.any_ours(measure.kernels(run, device))
    yield rows
