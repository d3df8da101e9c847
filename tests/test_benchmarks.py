"""The benchmark command on the CPU at tiny sizes. Nothing here says anything about speed."""

import json
import os

import pytest
import torch

from benchmarks import backward, blocks, measure, pool, quantised, sites, uses
from benchmarks.__main__ import main
from benchmarks.case import Case, Settings


@pytest.fixture(autouse=True)
def one_compile_thread(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the pool would leave it set


def test_command_prints_a_table_and_writes_json(tmp_path, monkeypatch, capsys):
    path = tmp_path / "results.json"
    command = "benchmarks sites --only head_4608 per_token --variants eager --device cpu --tiny"
    monkeypatch.setattr("sys.argv", [*command.split(), "--jobs", "1", "--json", str(path)])
    assert main() == 0
    assert "| per_token | eager" in capsys.readouterr().out
    rows = json.loads(path.read_text())["rows"]
    assert [row["case"] for row in rows] == ["head_4608", "per_token"]
    assert all(row["us"] > 0 and 0 < row["error"] < 0.01 and not row["fused"] for row in rows)


def troubled(name, settings):
    yield None
    if name == "raises":
        raise ValueError("on purpose")
    if name == "dies":
        os._exit(1)
    yield {"eager": {"us": 1.0}}


@pytest.mark.slow
def test_a_failing_case_does_not_stop_the_others():
    cases = [Case("test", name, troubled) for name in ("raises", "works", "dies")]
    results = pool.run(cases, Settings("cpu", True, ()), jobs=1, timeout=300)
    raised, worked, died = (result for _, result in results)
    assert "on purpose" in raised
    assert died == "its worker died"
    assert worked == {"eager": {"us": 1.0}}


@pytest.mark.parametrize(
    ("name", "activations"),
    [
        ("head_24576", 4),
        ("trtllm_packed_head_12288", 4),
        ("gated_27280", 4),
        ("per_token", 7),
        ("fp8_gated", 3.5),
        ("int8_gelu", 10),
    ],
)
def test_only_the_bytes_that_a_site_touches_count(name, activations):
    site = sites.SITES[name]
    inputs = site.inputs("meta")
    written = site.bytes_written()
    activation = 2 * site.batch * site.tokens * site.heads * site.head_size
    assert (site.bytes_read(inputs) + written) / activation == pytest.approx(activations, rel=0.02)


@pytest.mark.parametrize("name", sites.QUANTISED)
def test_a_quantised_site_is_large_and_near_its_reference(name):
    site = sites.QUANTISED[name]
    assert site.bytes_read(site.inputs("meta")) + site.bytes_written() >= 200e6
    inputs = site.shrunk().inputs("cpu")
    want = site.fn(*(x.double() for x in inputs))
    assert 0.004 < measure.error(quantised.dequantised(site.fn(*inputs)), want) < 2**-5


@pytest.mark.parametrize("use", ["fp8_row", "fp8_tensor", "int8", "int8_weights"])
def test_a_use_quantises_the_layers_that_see_tokens(use):
    pytest.importorskip("torchao")
    block = torch.nn.ModuleList(torch.nn.Linear(32, 32, dtype=torch.bfloat16) for _ in range(2))
    inputs = [torch.randn(rows, 32, dtype=torch.bfloat16) for rows in (64, 1)]
    settings = Settings("cpu", False, (), use=use)
    uses.apply(settings, [block], lambda: [f(x) for f, x in zip(block, inputs, strict=True)])
    assert [hasattr(layer.weight, "qdata") for layer in block] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "name", "use"),
    [(blocks.steps, "flux_single", "train_full"), (backward.steps, "gated_27280_learned", "bf16")],
)
def test_a_training_case_compares_its_gradients(steps, name, use):
    with torch.no_grad():
        *_, rows = steps(name, Settings("cpu", True, ("eager",), use=use))
    assert 0.001 < rows["eager"]["error"] < 0.05


def test_a_target_follows_the_use_and_the_card():
    assert blocks.target("int8", "flux_double", "NVIDIA H200") == 2.0
    assert blocks.target("int8", "flux_double", "NVIDIA A100") is None
    assert blocks.target("int8", "ltx2", "NVIDIA H200") is None


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("triton_poi_fused__scaled_dot_product_flash_attention_cat_3", "glue"),
        ("fx_fusion_norm_rope", "glue"),
        ("Memcpy DtoD (Device -> Device)", "glue"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_gelu_bias_TNT", "matmul"),
    ],
)
def test_kernels_are_sorted_into_kinds(kernel, kind):
    assert blocks.kind_of(kernel) == kind
