"""Attention whose keys fill no whole tiles is split, and its merge goes into the next kernel."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, everywhere, first_call, ops_called, relative_error, run_compiled

import fx_fusion
from fx_fusion._compare.clocks import kind_of
from fx_fusion._fusions import timing
from fx_fusion._fusions.attention import fusion, parts
from fx_fusion.patterns.attention import finder

attend = F.scaled_dot_product_attention
SPLIT = ["attention_parts", "attention_merge_"]


@pytest.fixture
def when_short(monkeypatch):
    """Splits from 200 keys on, whatever the timing."""
    monkeypatch.setattr(finder, "FEWEST_KEYS", 200)
    monkeypatch.setattr(finder, "FEWEST_SCORES", 0)
    monkeypatch.setattr(fusion, "card_of", lambda device: "any")
    monkeypatch.setattr(fusion.timing, "fewest_keys", lambda form, like: 200)


@pytest.fixture(params=DEVICES)
def device(request, when_short):
    cudnn = torch.nn.attention.SDPBackend.CUDNN_ATTENTION
    is_gpu = request.param == "cuda"
    with torch.nn.attention.sdpa_kernel(cudnn) if is_gpu else contextlib.nullcontext():
        yield request.param


def qkv(device="cpu", queries=40, keys=300, batch=2, heads=4, shared=4, dtype=torch.bfloat16):
    """As a model has them: `[batch, heads, tokens, channels]`, with the tokens first in memory."""
    sizes = (queries, heads), (keys, shared), (keys, shared)
    return [torch.randn(batch, *x, 64, dtype=dtype, device=device).transpose(1, 2) for x in sizes]


def rows(q, k, v):
    return attend(q, k, v).transpose(1, 2).flatten(2)


def assert_accurate(function, args, got):
    """Each part is rounded before the merge, which is one rounding more than eager's."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = function(*(x.double() for x in args))
    want = function(*args)
    assert relative_error(got, exact) <= math.sqrt(2) * 1.1 * relative_error(want, exact)
    assert got.squeeze().stride() == want.squeeze().stride()


CASES = {
    "cross": (rows, {}),
    "self": (rows, {"queries": 300}),
    "fp16": (rows, {"dtype": torch.float16}),
    "one key over": (rows, {"keys": 257, "batch": 1}),
    "one query": (rows, {"queries": 1, "heads": 16, "shared": 16}),
    "as it comes": (attend, {}),
    "grouped, and scaled": (lambda *x: attend(*x, scale=0.3, enable_gqa=True), {"shared": 2}),
    "shared by a batch": (lambda q, k, v: rows(q, *(x[:1].expand_as(x) for x in (k, v))), {}),
    "computed": (
        lambda q, k, v: rows(q * 2, k.flip(2), torch.cat([v[:, :, 9:], v[:, :, :9]], 2)),
        {},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_it_is_split(device, name):
    function, sizes = CASES[name]
    args = qkv(device, **sizes)
    compiled = run_compiled(function, *args)
    assert compiled.ops == SPLIT
    assert "ops.aten._scaled_dot_product" not in compiled.code
    assert_accurate(function, args, compiled.output)


@pytest.mark.slow
@pytest.mark.parametrize("function", [rows, attend])
def test_heads_first_in_memory(device, function):
    args = [x.contiguous() for x in qkv(device)]
    compiled = run_compiled(function, *args)
    assert [name.rstrip("_") for name in compiled.ops] == ["attention_parts", "attention_merge"]
    assert "triton_poi" not in compiled.code
    assert_accurate(function, args, compiled.output)


def test_one_graph_serves_all_lengths(device, monkeypatch):
    lengths, stock = [], parts.attend
    with everywhere(), torch.no_grad():
        compiled, first = first_call(rows, *qkv(device, keys=384), dynamic=True)
        assert [name.rstrip("_") for name in first.ops] == ["attention_parts", "attention_merge"]
        monkeypatch.setattr(parts, "attend", lambda *x: lengths.append(x[1].shape[2]) or stock(*x))
        for keys in (300, 512, 150, 3):
            args = qkv(device, queries=keys + 5, keys=keys, batch=3)
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_accurate(rows, args, compiled(*args))
    assert lengths == [256, 44, 512, 150, 3]


@pytest.mark.slow
def test_an_exported_program_with_any_length(when_short, tmp_path):
    class Attention(torch.nn.Module):
        forward = staticmethod(rows)

    keys = {2: torch.export.Dim("keys", min=2, max=5000)}
    with everywhere(), torch.no_grad():
        program = torch.export.export(Attention(), (*qkv(),), dynamic_shapes=({}, keys, keys))
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "a.pt2"), inductor_configs=fx_fusion.options()
        )
        package, args = torch._inductor.aoti_load_package(path), qkv(keys=411)
        assert ops_called(package, *args) == SPLIT
        assert_accurate(rows, args, package(*args))


def test_extreme_scores_on_one_side(device):
    sides = slice(0, 256), slice(256, None), slice(3, 4), slice(299, None)
    values = -3e4, -1e30, -torch.inf, 3e4, torch.inf, torch.nan
    with everywhere(), torch.no_grad():
        compiled, first = first_call(attend, *qkv(device))
        assert first.ops == SPLIT
        for side, value in [*((x, y) for x in sides for y in values), (slice(None), -torch.inf)]:
            q, k, v = qkv(device)
            q[..., 0], k[:, :, side, 0] = 1, value
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                want = attend(q, k, v)
            torch.testing.assert_close(
                compiled(q, k, v), want, atol=0.02, rtol=0.02, equal_nan=True
            )


def quantised(x):
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


READERS = {
    "a quantiser": (lambda x, _: quantised(x), ["activation"]),
    "of a matrix": (lambda x, _: quantised(x.flatten(0, 1)), ["activation"]),
    "in groups": (lambda x, _: quantised(x.unflatten(-1, (-1, 32))), ["activation"]),
    "and a reader": (lambda x, y: (*quantised(x), x @ y[0].T), ["activation"]),
    "of two streams": (
        lambda x, _: (*quantised(x[:, :8]), *quantised(x[:, 8:])),
        ["activation"] * 2,
    ),
    "beside a GELU": (lambda x, y: quantised(torch.cat([x, F.gelu(y)], -1)), ["activation"]),
    "behind a gate": (lambda x, y: quantised(x * F.silu(y)), ["activation"]),
    "a norm": (lambda x, y: (F.layer_norm(x, (256,)) * (1 + y[:, :1]) + y[:, 1:2],), ["adaln_"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_the_next_kernel_merges(device, name):
    read, kernels = READERS[name]
    args = *qkv(device), torch.randn(2, 40, 256, dtype=torch.bfloat16, device=device)

    def function(q, k, v, y):
        return read(rows(q, k, v), y)

    compiled = run_compiled(function, *args)
    assert compiled.ops == ["attention_parts", *kernels]
    for got, want in zip(compiled.output, function(*args), strict=True):
        assert relative_error(got, want) < (0.02 if got.itemsize == 1 else 0.006)


def test_half_a_head_is_merged_first(device):
    def function(q, k, v):
        return quantised(rows(q, k, v)[..., 32:224])

    compiled = run_compiled(function, *(args := qkv(device)))
    assert compiled.ops == [*SPLIT, "activation"]
    assert relative_error(compiled.output, function(*args)) < 0.02


def row_of(function, *args):
    with torch.no_grad():
        (row,) = fx_fusion.explain(function, *args).sites
    return row


def with_its_log(q, k, v):
    if q.is_cuda:
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[:2]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: attend(q, k, v, is_causal=True), "causal"),
        (lambda q, k, v: attend(q, k, v, q.new_zeros(304, 304)), "mask"),
        (with_its_log, "log-sum-exp"),
    ],
)
def test_what_is_declined(device, function, reason):
    assert reason in row_of(function, *qkv(device, queries=304, keys=304)).reason


@pytest.mark.gpu
def test_dropout_is_declined(when_short):
    def with_dropout(q, k, v):
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, 0.1)[0]

    assert "dropout" in row_of(with_dropout, *qkv("cuda")).reason


def test_training_is_left_alone(device):
    args = [x.requires_grad_() for x in qkv(device)]
    (row,) = fx_fusion.explain(rows, *args).sites
    assert "gradients" in row.reason


@pytest.mark.parametrize("keys", [384, 150])
def test_aligned_or_few_keys_are_no_site(when_short, keys):
    assert not fx_fusion.explain(rows, *qkv(keys=keys)).sites


@pytest.mark.parametrize(
    ("took", "pays"),
    [
        ([0.4, 3.6, 3.6, 4.0, 3.6, 4.0, 3.6], True),  # the card slows down after the first call
        ([1.6, 4.0, 3.6], False),
        ([0.004, 4.0, 3.96], False),
    ],
)
def test_only_a_clear_gain_counts(monkeypatch, tmp_path, took, pays):
    timed = []
    monkeypatch.setenv("FX_FUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fusion, "card_of", lambda device: "any")
    monkeypatch.setattr(timing, "_measure", lambda *case: timed.append(case[3]) or took)
    monkeypatch.setattr(finder, "FEWEST_SCORES", 0)
    monkeypatch.setattr(fusion.timing, "_SCORES", 2**23)
    args = qkv(queries=64, keys=27280, batch=1, heads=8, shared=4)
    grouped = partial(attend, enable_gqa=True)
    first = row_of(grouped, *args)
    timing._kept.cache_clear()  # as in another process
    assert first.fused == row_of(grouped, *args).fused == pays
    assert pays or "gains too little" in first.reason
    assert timed == [(4, 2, 64, 27280, 64, 64)]


@pytest.mark.gpu
def test_real_timing(monkeypatch, tmp_path):
    monkeypatch.setenv("FX_FUSION_CACHE_DIR", str(tmp_path))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        row = row_of(rows, *qkv("cuda", queries=20000, keys=20000, heads=16, shared=16))
    assert row.fused or "was timed" in row.reason
    assert len(list(tmp_path.iterdir())) == 1


def test_the_merge_counts_as_attention():
    assert kind_of("fx_fusion_attention_merge") == "attention"
    assert kind_of("fx_fusion_activation") == kind_of("triton_poi_fused_attention_0") == "glue"
