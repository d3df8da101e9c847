"""One denoising step of a whole transformer by wall clock, with each block compiled."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, variants, workloads
from benchmarks.case import Row, Settings, Steps

ROUNDS = 7
MODELS = {
    "flux": workloads.FLUX,
    "qwen_image": workloads.QWEN_IMAGE,
    "wan22_5b": workloads.WAN22_5B,
    "ltx2": workloads.LTX2,
}


def _step(model: Any, inputs: workloads.Inputs, variant: str, device: str) -> Callable[[], Any]:
    """A step that first puts its variant's compiled blocks in, so that variants share weights."""
    blocks = [each for each in model.modules() if type(each).__name__ in model._repeated_blocks]
    if variant != "eager":
        model.compile_repeated_blocks(dynamic=False, options=variants.options(variant, device))
    calls = [None if variant == "eager" else block._compiled_call_impl for block in blocks]

    def step() -> Any:
        for block, call in zip(blocks, calls, strict=True):
            block._compiled_call_impl = call
        return model(**inputs, return_dict=False)

    return step


def _compile(name: str, settings: Settings, folder: Path) -> dict[str, Row]:
    """Times the first step with empty caches, and again with only those on disk.

    Two layers compile to the same code as all of them, and leave room for other models.
    """
    device, workload = settings.device, MODELS[name]
    model, inputs = workload.load(workload.layers(2), device, settings.tiny)
    model(**inputs)
    variants.warm_up_compiler(device)
    rows: dict[str, Row] = {}
    names = settings.pick(("inductor", "ours"), ("eager", "tuned", "no_linear_gelu", "no_adaln"))
    for column in ("cold_s", "warm_s"):
        torch.compiler.reset()
        for variant in names:
            with variants.attempt(rows, variant) as row:
                variants.use_caches_in(folder / variant)
                row[column] = measure.seconds(_step(model, inputs, variant, device), device)
    return rows


def _time(name: str, settings: Settings, folder: Path, rows: dict[str, Row]) -> None:
    variants.forget_tuning(folder)  # which shared the card with other workers
    device, workload = settings.device, MODELS[name]
    depth = workload.layers(2) if settings.tiny else workload.depth
    model, inputs = workload.load(depth, device, settings.tiny)
    want = [result.float() for result in _step(model, inputs, "eager", device)()]
    timers = {}
    for variant in [each for each, row in rows.items() if "failed" not in row]:
        with variants.attempt(rows, variant) as row:
            variants.use_caches_in(folder / variant)
            step = _step(model, inputs, variant, device)
            row["from_eager"] = measure.error(step(), want)
            row["peak_mib"] = measure.peak_mib(step, device)
            timers[variant] = partial(measure.seconds, step, device)
    for variant, seconds in measure.medians(timers, ROUNDS).items():
        rows[variant]["step_ms"] = 1e3 * seconds


def steps(name: str, settings: Settings) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        rows = _compile(name, settings, Path(folder))
        yield None
        _time(name, settings, Path(folder), rows)
    yield rows
