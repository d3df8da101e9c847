"""Where a real block's GPU time goes: matmul, attention, and the glue, which is all the rest."""

import copy
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchmarks import measure, training, uses, variants, workloads
from benchmarks.case import Row, Settings, Steps
from fx_fusion._compare.clocks import KINDS, kind_of

ROUNDS, REPEATS = 3, 3  # of the profile
TURNS = 60  # for the total, where a gain of 0.2% is to show
HOST_CALLS, FEWEST_HOST_TURNS, HOST_SECONDS = 3, 25, 2  # for each variant
DRAWS = 4  # of the incoming gradient. In one, the error ratio of a small tensor varies by a tenth
SLOW_SECONDS = 0.1  # Inductor's int8 weight-only matmul takes that long, and gets fewer turns
# Inductor's glue ÷ ours, by use, block and card. Those of decoders are for the total.
TARGETS = json.loads(Path(__file__).with_name("targets.json").read_text())
BLOCKS = {
    "ltx2": (workloads.LTX2, "transformer_blocks.0"),
    "flux_double": (workloads.FLUX, "transformer_blocks.0"),
    "flux_single": (workloads.FLUX, "single_transformer_blocks.0"),
    "flux2_single": (workloads.FLUX2, "single_transformer_blocks.0"),
    "wan_1_3b": (workloads.WAN_1_3B, "blocks.0"),
    "wan22_5b": (workloads.WAN22_5B, "blocks.0"),
    "qwen_image": (workloads.QWEN_IMAGE, "transformer_blocks.0"),
    "hunyuan_video": (workloads.HUNYUAN_VIDEO, "transformer_blocks.0"),
    "z_image": (workloads.Z_IMAGE, "layers.0"),
    "qwen3_8b": (workloads.QWEN3_8B, "layers.0"),
}


def target(use: str, name: str, card: str) -> float | None:
    by_card = TARGETS.get(use, {}).get(name, {})
    return next((ratio for model, ratio in by_card.items() if model in card), None)


class _Captured(Exception):
    """Carries the block's inputs out of the model's forward."""


def load(name: str, device: str, tiny: bool) -> tuple[torch.nn.Module, Any, Any]:
    """A block, with the arguments that its own model gives it."""
    workload, path = BLOCKS[name]
    model, inputs = workload.load(workload.layers(1), device, tiny)
    block = model.get_submodule(path)

    def capture(_block: torch.nn.Module, args: Any, kwargs: Any) -> None:
        raise _Captured(args, kwargs)

    with block.register_forward_pre_hook(capture, with_kwargs=True):
        try:
            model(**inputs)
        except _Captured as captured:
            return block, *captured.args
    raise RuntimeError(f"{name}: the model never called its block")


def profile(run: Callable[[], Any], device: str) -> Row:
    found = measure.kernels(run, device, REPEATS)
    parts = {kind: [each for each in found if kind_of(each.name) == kind] for kind in KINDS}
    return {
        **{f"{kind}_us": sum(each.us for each in part) for kind, part in parts.items()},
        "launches": sum(each.launches for each in found),
        "glue_launches": sum(each.launches for each in parts["glue"]),
        "fused": measure.any_ours(found),
        **parts,
    }


def _host_times(runs: dict[str, Callable[[], Any]], device: str, turns: int) -> dict[str, Row]:
    """A host's speed drifts, so the ratio is taken within each turn."""
    timers = {each: partial(measure.host_us, run, device, HOST_CALLS) for each, run in runs.items()}
    samples = measure.turns(timers, turns)
    rows = {each: {"host_us": statistics.median(x[each] for x in samples)} for each in runs}
    for each, row in rows.items() if "inductor" in runs else ():
        row["host_ratio"] = statistics.median(x[each] / x["inductor"] for x in samples)
    return rows


def _accuracy(
    runs: dict[str, Callable[..., Any]], reference: Callable[..., Any], is_training: bool
) -> dict[str, Row]:
    draws = [{"draw": draw} for draw in range(DRAWS)] if is_training else [{}]
    squares: dict[str, Any] = dict.fromkeys(runs, 0)
    for draw in draws:
        want = reference(**draw)
        for each, run in runs.items():
            squares[each] += measure.errors(run(**draw), want).square() / len(draws)
    rows = {each: {"error": own.max().sqrt().item()} for each, own in squares.items()}
    for each, row in rows.items() if "inductor" in runs else ():
        ratios = (squares[each] / squares["inductor"]).sqrt()
        row["error_ratio"] = ratios.max().item()
        if is_training:
            row["gradient_ratio"] = ratios[len(want.results) :].max().item()
    return rows


def _step(
    block: torch.nn.Module, args: Any, kwargs: Any, settings: Settings, dtype: torch.dtype
) -> training.Step:
    """With the bf16 arguments in `dtype`."""

    def cast(given: Any) -> Any:
        return tree_map_only(
            torch.Tensor, lambda x: x.to(dtype) if x.dtype == torch.bfloat16 else x, given
        )

    if uses.is_training(settings):
        return training.block_step(block, args, kwargs, cast, is_full=settings.use == "train_full")
    args, kwargs = cast((args, kwargs))
    return lambda run: run(*args, **kwargs)


def steps(name: str, settings: Settings) -> Steps:
    device = settings.device
    block, args, kwargs = load(name, device, settings.tiny)
    uses.apply(settings, [block], partial(block, *args, **kwargs))
    step = _step(block, args, kwargs, settings, torch.bfloat16)
    rows: dict[str, Row] = {}
    runs: dict[str, Callable[..., Any]] = {}
    others = ("eager", "tuned", "no_linear_gelu", "no_adaln")
    for variant in settings.pick(("inductor", "ours"), others):
        with variants.attempt(rows, variant):
            runs[variant] = partial(step, variants.build_for(step, block, variant, device))
    yield None

    runs = variants.warmed_up(runs, rows)
    seconds = max((measure.seconds(run, device) for run in runs.values()), default=1)
    is_slow = seconds > SLOW_SECONDS
    turns = max(FEWEST_HOST_TURNS, round(HOST_SECONDS / (HOST_CALLS * seconds)))
    host = _host_times(runs, device, 1 if settings.tiny or is_slow else turns)
    head_start = 2 * max((each["host_us"] for each in host.values()), default=0)
    totals = measure.interleaved(runs, device, 3 if is_slow else TURNS, head_start)
    yield None

    count = 1 if is_slow else ROUNDS
    rounds = [{each: profile(run, device) for each, run in runs.items()} for _ in range(count)]
    for variant, run in runs.items():
        samples = sorted((each[variant] for each in rounds), key=lambda row: row["glue_us"])
        rows[variant].update(samples[count // 2], total_us=totals[variant], **host[variant])
        rows[variant]["peak_mib"] = measure.peak_mib(run, device)
    if "ours" in runs and device == "cuda":
        rows["ours"]["target"] = target(settings.use, name, torch.cuda.get_device_name())
    # The reference is unquantised fp32: attention in float64 would store its whole score matrix.
    if (plain := uses.unquantised(settings)) != settings:
        exact = load(name, device, settings.tiny)[0]
        uses.apply(plain, [exact], partial(exact, *args, **kwargs))
    else:
        exact = copy.deepcopy(block)  # the variants still need theirs in bf16
    reference = partial(_step(exact.float(), args, kwargs, settings, torch.float32), exact)
    for variant, row in _accuracy(runs, reference, uses.is_training(settings)).items():
        rows[variant].update(row)
    yield rows
