"""Single sites at production size, and a sweep over the token count, against the memory roof."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import measure, peers, quantised, variants
from benchmarks import spellings as sp
from benchmarks.case import Row, Settings, Steps
from benchmarks.site_inputs import Site

ROUNDS = 9

# Where fusing may not pay. These also run with the site forced to fuse.
MARGINAL = {
    fn.__name__: Site(fn, 1, 4096, 24)
    for fn in (sp.rope, sp.rope_fed, sp.rope_then, sp.rope_cat, sp.norm, sp.norm_fed, sp.norm_cat)
} | {
    "adaln_fed": Site(sp.adaln_fed, 1, 4096, 24),
    "rope_size_32": Site(sp.rope_halves, 1, 32768, 16, 32),
    "rope_size_72": Site(sp.rope_halves, 1, 32768, 16, 72),
}
# Each moves 200 MB or more. These also run under tuned Inductor, which torchao turns on.
QUANTISED = {
    "fp8_plain": Site(quantised.plain, 1, 32768, 24),
    "fp8_groups": Site(quantised.groups, 1, 32768, 24),
    "fp8_adaln": Site(quantised.adaln, 1, 27280, 24),
    "fp8_gated": Site(quantised.gated, 1, 27280, 24),
    "fp8_rms": Site(quantised.rms, 1, 24576, 32),
    "fp8_gelu": Site(quantised.gelu, 1, 8192, 24),
    "fp8_gelu_32768": Site(quantised.gelu, 1, 4096, 64),
    "fp8_exact_gelu": Site(quantised.exact_gelu, 1, 8192, 24),
    "fp8_swiglu": Site(quantised.swiglu, 1, 8192, 32),
    "fp8_cat_gelu": Site(quantised.cat_gelu, 1, 4608, 24),
    "fp8_cat_swiglu": Site(quantised.cat_swiglu, 1, 4608, 48),
    "int8_gelu": Site(quantised.int32_gelu, 1, 4096, 24),
}
SITES = {
    "head_4608": Site(sp.flux, 1, 4608, 24),
    "head_24576": Site(sp.flux, 2, 12288, 32),
    "across_32760": Site(sp.wan, 1, 32760, 12),
    "across_27280": Site(sp.wan, 1, 27280, 24),
    "adaln_4096": Site(sp.adaln, 1, 4096, 24),
    "adaln_32760": Site(sp.adaln, 1, 32760, 12),
    "adaln_27280": Site(sp.adaln, 1, 27280, 24),
    "gated_4096": Site(sp.gated, 1, 4096, 24),
    "gated_27280": Site(sp.gated, 1, 27280, 24),
    "per_token": Site(sp.per_token, 1, 27280, 24),
    "linear_gelu": Site(sp.linear_gelu, 1, 4096, 24),
    "sandwich": Site(sp.sandwich, 1, 4224, 30),
    "split_tables": Site(sp.ltx2, 2, 6144, 32),
    "complex_table": Site(sp.qwen_image, 1, 4096, 24),
    "head_size_72": Site(sp.flux, 2, 16384, 16, 72),
    "rope_size_80": Site(sp.rope_halves, 1, 32768, 16, 80),
    "halves_size_96": Site(sp.qwen3, 1, 32768, 16, 96),
    "adaln_width_384": Site(sp.adaln, 1, 131072, 3),
    "gated_width_384": Site(sp.gated, 1, 131072, 3),
    "adaln_width_1024": Site(sp.adaln, 1, 65536, 8),
    **{
        f"trtllm_{fn.__name__}_{tokens}": Site(fn, 2, tokens, 32, head_size)
        for fn in (sp.packed_across, sp.packed_head, sp.single_across, sp.single_norm)
        for tokens, head_size in ((12288, 128), (504, 64))
    },
    **MARGINAL,
    **QUANTISED,
}
SWEEP = {
    f"{kind}@{tokens}": Site(fn, 1, tokens, heads)
    for kind, fn, heads in (
        ("grouped", sp.qwen3, 32),
        ("across", sp.wan, 24),
        ("rope", sp.rope, 24),
        ("norm", sp.norm, 24),
        ("adaln", sp.adaln, 24),
        ("gated", sp.gated, 24),
    )
    for tokens in (1, 8, 64, 512, 4096, 32768, 100000)
}


def steps(name: str, settings: Settings) -> Steps:
    site = (SITES | SWEEP)[name]
    site = site.shrunk() if settings.tiny else site
    usual = ["inductor", "ours", *(["forced"] if name in MARGINAL else [])]
    usual += ["tuned"] if name in QUANTISED else []
    usual += peers.able(site) if settings.device == "cuda" else []
    others = [variant for variant in ("eager", "tuned", "forced") if variant not in usual]
    rows: dict[str, Row] = {}
    compiled = _compile(site, settings.pick(usual, others), settings.device, rows)
    yield None  # holding no tensors, as many cases wait at once
    yield None  # for the profiler
    _time(site, compiled, settings.device, rows)
    yield rows


def _compile(
    site: Site, names: list[str], device: str, rows: dict[str, Row]
) -> dict[str, Callable[..., Any]]:
    inputs, compiled = site.inputs(device), {}
    for name in names:
        with variants.attempt(rows, name):
            if name in peers.PEERS:
                fn, args = peers.call(name, site, inputs)
                fn(*args)
            else:
                fn = variants.build(site.fn, name, device, *inputs)
            compiled[name] = fn
    return compiled


def _time(
    site: Site, compiled: dict[str, Callable[..., Any]], device: str, rows: dict[str, Row]
) -> None:
    inputs = site.inputs(device)
    want = site.fn(*(x.to(torch.promote_types(x.dtype, torch.float64)) for x in inputs))
    moved = site.bytes_read(inputs) + site.bytes_written()
    timers = {}
    for name, fn in compiled.items():
        with variants.attempt(rows, name) as row:
            args = peers.call(name, site, inputs)[1] if name in peers.PEERS else inputs
            run = partial(fn, *args)
            found = measure.kernels(run, device)
            row["launches"] = sum(kernel.launches for kernel in found)
            row["fused"], row["kernels"] = measure.any_ours(found), found
            row["peak_mib"] = measure.peak_mib(run, device)
            row["error"] = measure.error(quantised.dequantised(run()), want)
            timers[name] = measure.replay(fn, args, moved, device)
    timers["roof"], roof_bytes = measure.roof(device)
    micros = measure.medians(timers, ROUNDS)
    roof = roof_bytes / micros.pop("roof")
    for name, us in micros.items():
        rows[name].update(us=us, mb=moved / 1e6, roof_tb_s=roof / 1e6, shape=site[1:])
        if site.fn is not sp.linear_gelu:  # which arithmetic bounds, not memory
            rows[name]["of_roof"] = moved / us / roof
