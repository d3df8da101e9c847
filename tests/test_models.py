"""Real diffusers and transformers models, unmodified."""

import copy

import pytest
import torch
from harness import relative_error, run_compiled
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map_only
from zoo import EXPECTED, ZOO

import fx_fusion

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
MAIN = "flux", "wan", "ltx2", "qwen_image", "hunyuan_video", "z_image", "qwen3"
QUICK_WITH_CODE = {"qwen3"}


def build(name, device, dtype):
    model, inputs = ZOO[name](device, dtype)
    if EXPECTED[name].needs_warmup:
        model(**inputs)
    return model, inputs


def in_float32(model, inputs):
    """The answer of the same weights and inputs in higher precision."""
    widen = lambda x: x.float() if x.is_floating_point() else x  # noqa: E731
    return copy.deepcopy(model).float()(**tree_map_only(torch.Tensor, widen, inputs))[0]


def count_cases():
    cases = [(name, "bf16", False) for name in ZOO]
    cases += [(name, "fp16", False) for name in MAIN]
    # With symbolic sizes, a model takes up to a minute to trace.
    cases += [(name, "bf16", True) for name in MAIN]
    for name, dtype, dynamic in (*cases, ("wan", "fp32", False), ("qwen3", "fp32", True)):
        is_quick = dtype == "bf16" and (name == "qwen3" if dynamic else name in MAIN)
        label = f"{name}-{dtype}-{'dynamic' if dynamic else 'static'}"
        marks = () if is_quick else pytest.mark.slow
        yield pytest.param(name, DTYPES[dtype], dynamic, id=label, marks=marks)


@pytest.mark.parametrize(("name", "dtype", "dynamic"), list(count_cases()))
@torch.no_grad()
def test_every_site_is_found_and_fused(name, dtype, dynamic):
    model, inputs = build(name, "cpu", dtype)
    with torch._dynamo.config.patch(assume_static_by_default=not dynamic):
        report = fx_fusion.explain(model, **inputs)
    assert report.counts == {kind: getattr(EXPECTED[name], kind) for kind in report.counts}
    assert all(row.fused for row in report.sites if row.kind in ("norm_rope", "modulate")), report
    assert not any(row.kind == "near_miss" for row in report.sites), report
    assert any(isinstance(size, str) for row in report.sites for size in row.shape) == dynamic


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK_WITH_CODE else pytest.mark.slow) for n in ZOO]
)
@torch.no_grad()
def test_reference_ops_match_eager_in_float32(name):
    model, inputs = build(name, "cpu", torch.float32)
    compiled = run_compiled(model, **inputs)
    assert any(op.startswith("norm_rope") for op in compiled.ops)
    assert relative_error(compiled.output[0], model(**inputs)[0]) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_kernels_run_and_are_as_accurate_as_inductor(name, record_property):
    model, inputs = build(name, "cuda", torch.bfloat16)
    report = fx_fusion.explain(model, **inputs)
    assert report.counts == {kind: getattr(EXPECTED[name], kind) for kind in report.counts}
    assert all(row.fused for row in report.sites if row.kind in ("norm_rope", "modulate")), report

    ours, stock = torch.compile(model, backend="fx_fusion"), torch.compile(model)
    ours(**inputs)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        ours(**inputs)
        torch.cuda.synchronize()
    names = [event.name for event in trace.events()]
    for family, kinds in (("norm_rope", ("norm_rope", "norm_only")), ("adaln", ("modulate",))):
        calls = sum(each.startswith(f"fx_fusion::{family}") for each in names)
        assert names.count(f"fx_fusion_{family}") == calls
        assert calls > 0 or not any(report.counts[kind] for kind in kinds)

    # One draw of so small a model is noisy, so the errors are pooled over several.
    got = {"ours": [], "stock": [], "exact": []}
    for _ in range(8):
        got["ours"].append(ours(**inputs)[0])
        got["stock"].append(stock(**inputs)[0])
        got["exact"].append(in_float32(model, inputs))
        inputs = tree_map_only(torch.Tensor, redrawn, inputs)
    ratio = relative_error(got["ours"], got["exact"]) / relative_error(got["stock"], got["exact"])
    record_property("error_ratio", round(ratio, 3))
    assert ratio <= 1.1


def redrawn(x):
    """Activations and token ids change; timesteps, positions and masks stay."""
    if x.dtype == torch.bfloat16:
        return torch.randn_like(x)
    return torch.randint_like(x, 3, 64) if x.dtype == torch.int64 else x
