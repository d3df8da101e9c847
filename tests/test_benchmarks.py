"""The benchmark command on the CPU at tiny sizes. Nothing here says anything about speed."""

import json
import os

import pytest
from torch.utils._pytree import tree_leaves

from benchmarks import blocks, pool, sites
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
    [("head_24576", 4), ("trtllm_packed_head_12288", 4), ("gated_27280", 4), ("per_token", 7)],
)
def test_only_the_bytes_that_a_site_touches_count(name, activations):
    site = sites.SITES[name]
    inputs = site.inputs("meta")
    written = sum(result.nbytes for result in tree_leaves(site.fn(*inputs)))
    activation = 2 * site.batch * site.tokens * site.heads * site.head_size
    assert (site.bytes_read(inputs) + written) / activation == pytest.approx(activations, rel=0.02)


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
