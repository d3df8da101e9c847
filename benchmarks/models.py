"""One step of a whole transformer by wall clock, with each block compiled."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure, training, uses, variants, workloads
from benchmarks.case import Row, Settings, Steps
from benchmarks.cuda_graphs import BlockGraphs

FEWEST_ROUNDS, LEAST_SECONDS = 7, 2  # for each variant. A short step varies with the host
MODELS = {
    "flux": workloads.FLUX,
    "qwen_image": workloads.QWEN_IMAGE,
    "wan22_5b": workloads.WAN22_5B,
    "ltx2": workloads.LTX2,
    "flux_256": workloads.FLUX_256,
    "qwen3_decode": workloads.QWEN3_8B_DECODE,
}


def _blocks(model: Any) -> list[Any]:
    return [each for each in model.modules() if type(each).__name__ in model._repeated_blocks]


def load(name: str, depth: dict[str, int], settings: Settings) -> tuple[Any, workloads.Inputs]:
    model, inputs = MODELS[name].load(depth, settings.device, settings.tiny)
    uses.apply(settings, _blocks(model), partial(model, **inputs))
    return model.train(uses.is_training(settings)), inputs


def step_of(
    model: Any, inputs: workloads.Inputs, variant: str, device: str, graphs: bool = False
) -> Callable[[], Any]:
    """A step that first puts its variant's compiled blocks in, so that variants share weights."""
    blocks = _blocks(model)
    if variant != "eager":
        options = variants.options(variant, device)
        for block in blocks:
            block.compile(dynamic=False, options=options)
    calls = [None if variant == "eager" else block._compiled_call_impl for block in blocks]
    if graphs:
        wrap = BlockGraphs().wrap
        calls = [wrap(call or block._call_impl) for block, call in zip(blocks, calls, strict=True)]

    run = (
        training.model_step(model, inputs)
        if model.training
        else partial(model, **inputs, return_dict=False)
    )

    def step() -> Any:
        for block, call in zip(blocks, calls, strict=True):
            block._compiled_call_impl = call
        return run()

    return step


def _compile(name: str, settings: Settings, folder: Path) -> dict[str, Row]:
    """Times the first step with empty caches, and again with only those on disk.

    Two layers compile to the same code as all of them, and leave room for other models.
    """
    device, workload = settings.device, MODELS[name]
    model, inputs = load(name, workload.layers(2), settings)
    model(**inputs)
    variants.warm_up_compiler(device)
    rows: dict[str, Row] = {}
    names = settings.pick(("inductor", "ours"), ("eager", "tuned", "no_linear_gelu", "no_adaln"))
    for column in ("cold_s", "warm_s"):
        torch.compiler.reset()
        for variant in names:
            with variants.attempt(rows, variant) as row:
                variants.use_caches_in(folder / variant)
                row[column] = measure.seconds(step_of(model, inputs, variant, device), device)
    return rows


def _time(name: str, settings: Settings, folder: Path, rows: dict[str, Row]) -> None:
    variants.forget_tuning(folder)  # which shared the card with other workers
    device, workload = settings.device, MODELS[name]
    depth = workload.layers(2) if settings.tiny else workload.depth
    model, inputs = load(name, depth, settings)
    want = [result.float() for result in step_of(model, inputs, "eager", device)()]
    timers = {}
    for variant in [each for each, row in rows.items() if "failed" not in row]:
        with variants.attempt(rows, variant) as row:
            variants.use_caches_in(folder / variant)
            step = step_of(model, inputs, variant, device)
            step()  # compiles, which would count towards the peak
            row["peak_mib"] = measure.peak_mib(step, device)
            if settings.cuda_graphs:
                step = step_of(model, inputs, variant, device, graphs=True)
                step()  # captures, so that the values below are those of a replay
            row["from_eager"] = measure.error(step(), want)
            timers[variant] = partial(measure.seconds, step, device)
    once = max((timer() for timer in timers.values()), default=LEAST_SECONDS)
    rounds = 1 if settings.tiny else max(FEWEST_ROUNDS, round(LEAST_SECONDS / once))
    for variant, seconds in measure.medians(timers, rounds).items():
        rows[variant]["step_ms"] = 1e3 * seconds


def steps(name: str, settings: Settings) -> Steps:
    with tempfile.TemporaryDirectory() as folder:
        rows = _compile(name, settings, Path(folder))
        yield None
        _time(name, settings, Path(folder), rows)
    yield rows
