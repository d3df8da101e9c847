"""The backward of single sites, against the memory roof. Each moves 200 MB or more."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import measure, variants
from benchmarks.case import Row, Settings, Steps
from benchmarks.sites import SITES

ROUNDS = 9
# A site, and the activations that its backward must read and write: without weights, and with.
_MOVED = {
    "head_24576": (6, 6),
    "across_32760": (6, 6),
    "adaln_27280": (3, 3),
    "gated_27280": (5, 6),
    "sandwich": (6, 6),
}
CASES = [f"{site}_{learns}" for site in _MOVED for learns in ("frozen", "learned")]


def steps(name: str, settings: Settings) -> Steps:
    site_name, _, learns = name.rpartition("_")
    device, is_learned = settings.device, learns == "learned"
    site = SITES[site_name]
    # A batch of two, as stock Inductor 2.11 fails on the gradient of a [1, 1, width] tensor.
    site = site._replace(batch=2, tokens=max(site.batch * site.tokens, 8192) // 2)
    site = site.shrunk() if settings.tiny else site
    backward = partial(_backward, site.inputs(device), is_learned)
    rows: dict[str, Row] = {}
    compiled = {}
    for variant in settings.pick(("inductor", "ours"), ("eager", "tuned")):
        with variants.attempt(rows, variant):
            compiled[variant] = variants.build_for(
                lambda fn: backward(fn)(), site.fn, variant, device
            )
    yield None
    yield None  # for the profiler

    runs = variants.warmed_up({each: backward(fn) for each, fn in compiled.items()}, rows)
    timers = {variant: partial(_gpu_us, run, device) for variant, run in runs.items()}
    timers["roof"], roof_bytes = measure.roof(device)
    micros = measure.medians(timers, 1 if settings.tiny else ROUNDS)
    roof = roof_bytes / micros.pop("roof")
    want = _backward(site.inputs(device), is_learned, site.fn, torch.float64)()
    first, *others = site.inputs("meta")
    tables = sum(x.nbytes for x in others if x.shape != first.shape)
    moved = _MOVED[site_name][is_learned] * first.nbytes + tables
    for variant, us in micros.items():
        rows[variant].update(us=us, mb=moved / 1e6, of_roof=moved / us / roof)
        found = measure.kernels(runs[variant], device)
        rows[variant].update(fused=measure.any_ours(found), glue=found)
        rows[variant]["error"] = measure.error(runs[variant](), want)
    yield rows


@torch.enable_grad()
def _backward(
    inputs: list[Tensor], is_learned: bool, fn: Callable[..., Any], dtype: torch.dtype | None = None
) -> Callable[[], Any]:
    """Runs the forward. Rotary tables, which are float32, are never learned."""

    def leaf(x: Tensor) -> Tensor:
        is_wanted = x.shape == inputs[0].shape or (is_learned and x.dtype == torch.bfloat16)
        return x.detach().to(dtype or x.dtype).requires_grad_(is_wanted)

    leaves = list(map(leaf, inputs))
    with torch._functorch.config.patch(donated_buffer=False):  # so that it can run again
        results = tree_leaves(fn(*leaves))
    torch.manual_seed(0)
    seeds = [torch.randn_like(each, dtype=torch.bfloat16).to(each.dtype) for each in results]
    wanted = [each for each in leaves if each.requires_grad]
    return partial(torch.autograd.grad, results, wanted, seeds, retain_graph=True)


def _gpu_us(run: Callable[[], Any], device: str) -> float:
    return sum(kernel.us for kernel in measure.kernels(run, device))
