"""One call of a whole VAE decoder, encoder or UNet: its time, its memory and its error.

Both backends have torch's default settings. In a case that ends with `_static`, they have fixed
sizes and no limit on recompiles, which helps Inductor where a graph break cuts a model into blocks.
"""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchmarks import blocks, measure, vaes, variants
from benchmarks.case import Row, Settings, Steps

TURNS = 9
RECOMPILE_LIMIT = 8  # torch's own, which the pool has lifted
_MODELS = {
    "sdxl_unet": vaes.SDXL_UNET,
    "vae_flux": vaes.FLUX,
    "vae_wan21": vaes.WAN21,
    "vae_wan22": vaes.WAN22,
    "vae_qwen_image": vaes.QWEN_IMAGE,
    "vae_ltx2": vaes.LTX2,
    "wan21_encoder": vaes.WAN21_ENCODER,
}
DECODERS = [
    *(f"{name}_dynamic" for name in _MODELS if name.startswith("vae")),
    *_MODELS,
    "vae_wan21_float32",
    "vae_wan22_float32",
    "vae_wan21_static",
    "vae_wan22_static",
]


def _cast(given: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(dtype), given)


def _reference(model: torch.nn.Module, args: Any) -> Any:
    """In float32, and without the TF32 that convolutions use by default."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = torch.nn.Module.to(copy.deepcopy(model), torch.float32)
        return exact(*_cast(args, torch.float32))


def steps(name: str, settings: Settings) -> Steps:
    base, _, way = (name, "", "") if name in _MODELS else name.rpartition("_")
    device, dynamic = settings.device, {"dynamic": True, "static": False}.get(way)
    dtype = torch.float32 if way == "float32" else torch.bfloat16
    model, args = _MODELS[base].load(device, settings.tiny, dtype)
    if way != "static":
        torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
    variants.warm_up_compiler(device)
    rows: dict[str, Row] = {}
    runs: dict[str, Callable[[], Any]] = {}
    with tempfile.TemporaryDirectory() as folder:
        others = ("eager",) if way else ("eager", "no_winograd")
        for variant in settings.pick(("inductor", "ours"), others):
            with variants.attempt(rows, variant) as row:
                variants.use_caches_in(Path(folder, variant))
                run = partial(variants.compiled(model, variant, device, dynamic), *args)
                with variants.untuned():
                    torch.cuda.empty_cache()  # the other workers need room
                    row["cold_s"], runs[variant] = measure.seconds(run, device), run
        yield None

        runs = variants.warmed_up(runs, rows)
    host = {each: measure.host_us(run, device, 2) for each, run in runs.items()}
    totals = measure.interleaved(runs, device, TURNS, max(host.values(), default=0))
    yield None

    want = _reference(model, args)
    for variant, run in runs.items():
        rows[variant].update(blocks.profile(run, device), total_us=totals[variant])
        rows[variant]["peak_mib"] = measure.peak_mib(run, device)
        rows[variant]["error"] = measure.errors(run(), want)[0].item()  # of the frames
    if "ours" in runs and device == "cuda":
        rows["ours"]["target"] = blocks.target("decoders", name, torch.cuda.get_device_name())
    yield rows
