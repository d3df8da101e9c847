"""The glue in front of an MXFP8 or NVFP4 matmul, with torchao's own quantisers.

Only Blackwell has those matmuls, so a site ends at its codes and swizzled scales.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import measure, variants
from benchmarks.case import Row, Settings, Steps

TOKENS, WIDTH, ROUNDS = 8192, 3072, 9
TIMES_THE_FLOOR = {"mxfp8": 1.35, "nvfp4_static": 1.7, "nvfp4": 3.0}  # the targets
CASES = [f"{site}_{kind}" for site in ("adaln", "gelu", "swiglu") for kind in TIMES_THE_FLOOR]


def _produced(site: str, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    if site == "adaln":
        return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift
    gate, up = x.chunk(2, -1)
    return F.gelu(x, approximate="tanh") if site == "gelu" else F.silu(gate) * up


def _site(name: str) -> Any:
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    site, _, kind = name.partition("_")

    def glue(x: Tensor, scale: Tensor, shift: Tensor, given: Tensor) -> Any:
        x = _produced(site, x, scale, shift)
        if kind == "mxfp8":
            return to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL, True)[::-1]
        whole = per_tensor_amax_to_scale(x.abs().max()) if kind == "nvfp4" else given
        made = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=whole, is_swizzled_scales=True)
        return made.qdata, made.scale

    return glue


def _inputs(name: str, settings: Settings) -> list[Tensor]:
    tokens, width = (5, 64) if settings.tiny else (TOKENS, WIDTH)
    shapes = (tokens, width if name.startswith("adaln") else 4 * width), (1, width), (1, width)
    drawn = [torch.randn(each, device=settings.device, dtype=torch.bfloat16) for each in shapes]
    return [*drawn, torch.tensor(0.01, device=settings.device)]


def steps(name: str, settings: Settings) -> Steps:
    device, glue, inputs = settings.device, _site(name), _inputs(name, settings)
    rows: dict[str, Row] = {}
    compiled = {}
    for variant in settings.pick(("inductor", "ours"), ("eager",)):
        with variants.attempt(rows, variant):
            compiled[variant] = variants.build(glue, variant, device, *inputs)
    yield None
    yield None  # for the profiler

    want, timers = glue(*inputs), {}
    moved = inputs[0].nbytes + sum(each.nbytes for each in want)
    for variant, function in compiled.items():
        with variants.attempt(rows, variant) as row:
            found = measure.kernels(run := partial(function, *inputs), device)
            row["fused"], row["kernels"] = measure.any_ours(found), found
            same = run()[0].view(torch.uint8) == want[0].view(torch.uint8)
            row["same_codes"] = same.float().mean().item()
            timers[variant] = measure.replay(function, inputs, moved, device)
    timers["roof"], roof_bytes = measure.roof(device)
    micros = measure.medians(timers, ROUNDS)
    floor = moved / roof_bytes * micros.pop("roof")
    for variant, us in micros.items():
        rows[variant].update(us=us, floor_us=floor, times_the_floor=us / floor)
    if "ours" in micros:
        rows["ours"]["target"] = TIMES_THE_FLOOR[name.partition("_")[2]]
    yield rows
