"""Host time of a call at decoding size, with no CUDA graph to hide it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import measure, variants
from benchmarks.case import Row, Settings, Steps
from benchmarks.sites import SWEEP

ROUNDS, CALLS = 9, 100  # too few launches to fill the GPU's queue and block on it
HOST = ("grouped@1", "grouped@64", "adaln@1")


class _LastOp(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **(kwargs or {}))
        if op.namespace == "fx_fusion":
            self.call = call
        return call()


def _bare_op(name: str, inputs: list[Tensor], in_place: bool) -> Callable[[], Any]:
    """The `torch.ops.fx_fusion` call alone, which is what Inductor's generated code makes."""
    from fx_fusion import ops

    inputs = [tensor.clone() for tensor in inputs]
    with _LastOp() as last:
        if name.startswith("adaln"):
            (ops.adaln_ if in_place else ops.adaln)(*inputs)
        else:
            q, k, wq, wk, cos, sin = inputs
            norm_rope = ops.norm_rope_ if in_place else ops.norm_rope
            norm_rope(q, k, rope=(cos, sin), interleaved=False, q_weight=wq, k_weight=wk)
    return last.call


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
    runs = {}
    for variant in settings.pick(("inductor", "ours", "forced", "op", "op_in_place"), ("eager",)):
        with variants.attempt(rows, variant):
            if variant.startswith("op"):
                runs[variant] = _bare_op(name, inputs, in_place=variant == "op_in_place")
            else:
                runs[variant] = partial(variants.build(site.fn, variant, device, *inputs), *inputs)
    yield None

    calls = 1 if settings.tiny else CALLS
    timers = {variant: partial(_host_us, run, device, calls) for variant, run in runs.items()}
    for variant, us in measure.medians(timers, ROUNDS).items():
        rows[variant]["host_us"] = us
    for variant, run in runs.items():  # last, because the profiler leaves launches slower
        rows[variant]["fused"] = measure.any_ours(measure.kernels(run, device))
    yield rows
