"""A whole few-step run by wall clock: four steps of the transformer, and the VAE's decode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import measure, models, vaes, variants
from benchmarks.case import Row, Settings, Steps

STEPS, ROUNDS = 4, 3
CHUNKS = 3  # after which a causal decoder has compiled all that it will
# Each has its VAE, and the frames of its latents.
PIPELINES = {
    "flux": (vaes.FLUX, None),
    "qwen_image": (vaes.QWEN_IMAGE, 1),
    "wan22_5b": (vaes.WAN22, 31),
    "ltx2": (vaes.LTX2, 16),
}


def _call(decoder: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may give up on the decoder's own frame for one variant, and then skips it for all."""
    return decoder._call_impl(*args, **kwargs)


def _decode(vae: Any, variant: str, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """First puts its variant's compiled decoder in, so that variants share weights."""
    decoder = vae.decoder
    call = partial(variants.compiled(_call, variant, device), decoder)

    def decode(latents: torch.Tensor) -> torch.Tensor:
        decoder._compiled_call_impl = call
        return vae.decode(latents, return_dict=False)[0]

    return decode


def steps(name: str, settings: Settings) -> Steps:
    (kind, frames), device, workload = PIPELINES[name], settings.device, models.MODELS[name]
    vae, rows = kind.build(device, settings.tiny), dict[str, Row]()
    length = [min(frames, CHUNKS) if settings.tiny else frames] if frames else []
    shape = (*kind.shape[:2], *length, *(kind.tiny_area if settings.tiny else kind.shape[-2:]))
    latents = torch.randn(shape, dtype=torch.bfloat16, device=device)
    names = settings.pick(("inductor", "ours"), ("eager",))
    decodes = {each: _decode(vae, each, device) for each in (*names, "eager")}
    # Two layers compile to the same code as all of them, and leave room for other models.
    model, inputs = models.load(name, workload.layers(2), settings)
    for variant in names:
        with variants.attempt(rows, variant), variants.untuned():
            models.step_of(model, inputs, variant, device)()
            decodes[variant](latents[:, :, :CHUNKS] if kind.earlier else latents)
    yield None

    if not settings.tiny:
        model, inputs = models.load(name, workload.depth, settings)
    want, timers = decodes["eager"](latents).float(), {}
    for variant in [each for each in names if "failed" not in rows[each]]:
        with variants.attempt(rows, variant) as row:
            step, decode = models.step_of(model, inputs, variant, device), decodes[variant]
            step()
            row["from_eager"] = measure.error(decode(latents), want)
            timers[variant] = partial(_run, step, partial(decode, latents), device)
    samples = [{each: timer() for each, timer in timers.items()} for _ in range(ROUNDS)]
    for variant in timers:
        rows[variant].update(sorted((x[variant] for x in samples), key=_whole)[ROUNDS // 2])
    yield rows


def _run(step: Callable[[], Any], decode: Callable[[], Any], device: str) -> Row:
    steps_ms = 1e3 * measure.seconds(lambda: [step() for _ in range(STEPS)], device)
    decode_ms = 1e3 * measure.seconds(decode, device)
    return {"run_ms": steps_ms + decode_ms, "steps_ms": steps_ms, "decode_ms": decode_ms}


def _whole(row: Row) -> float:
    return row["run_ms"]
