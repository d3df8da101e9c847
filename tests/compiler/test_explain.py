"""`fx_fusion.explain` and its report."""

import inspect
import json
import re

import blocks
import pytest
import torch
from blocks import Block, BrokenBlock, Stack, assert_close, block_inputs, norm_rope
from expecttest import assert_expected_inline
from harness import DEVICES, everywhere, run_compiled
from torch._dynamo.testing import CompileCounter

import fx_fusion

PATHS = ["blocks.{}", "blocks.{}.norm_q", "blocks.{}.norm_k", "blocks.{}"]


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def paths(count):
    return [path.format(number) for number in range(count) for path in PATHS]


def test_the_table_folds_repeated_blocks():
    with fx_fusion.config.patch(adaln=False):
        table = str(fx_fusion.explain(Stack(3), *block_inputs()))
    assert_expected_inline(
        re.sub(r"py:\d+", "py:NN", table),
        """\
100% of the matmul and convolution FLOPs were compiled.

module           source        kind       shape                 count  saved    outcome
blocks.*         blocks.py:NN  modulate   float32[2, 6, 32]     6               not fused: fx_fusion.config.adaln is off
blocks.*.norm_q  blocks.py:NN  norm_rope  float32[2, 6, 2, 16]  3      70.8 kB  fused, in place
blocks.*.norm_k  blocks.py:NN  norm_rope  float32[2, 6, 2, 16]  3      70.8 kB  fused, in place
6 of 12 sites fused, 6 in place; 142 kB less memory traffic than in eager mode""",  # noqa: E501
    )


@pytest.mark.parametrize("device", DEVICES)
def test_rows_say_what_the_backend_does(device):
    model, args = Block().to(device), block_inputs(device)
    assert run_compiled(model, *args).ops == ["adaln", "norm_rope_", "adaln_"]
    report = fx_fusion.explain(model, *args)  # on a warm cache
    assert [(row.module, row.kind, row.fused, row.in_place) for row in report.sites] == [
        ("(top)", "modulate", True, False),
        ("norm_q", "norm_rope", True, True),
        ("norm_k", "norm_rope", True, True),
        ("(top)", "modulate", True, True),
    ]
    assert fx_fusion.explain(model, *args) == report

    lines = inspect.getsource(blocks).splitlines()
    sources = [lines[int(row.source.removeprefix("blocks.py:")) - 1] for row in report.sites]
    assert "layer_norm" in sources[0] and "normed * weight" in sources[1]


def test_json_holds_every_row():
    report = fx_fusion.explain(norm_rope, torch.randn(2, 6, 2, 16), *blocks.tables())
    data = json.loads(report.to_json())
    assert data["counts"] == {"norm_rope": 1, "norm_only": 0, "rope_only": 0, "modulate": 0}
    assert data["sites"] == [vars(report.sites[0]) | {"shape": [2, 6, 2, 16]}]
    assert data["sites"][0]["bytes_saved"] > 0


def test_a_model_with_no_sites():
    report = fx_fusion.explain(torch.nn.Linear(64, 64), torch.ones(64))
    assert str(report).endswith("\nfx_fusion found no sites")
    with pytest.raises(TypeError, match="model: expected a module or a function, got str"):
        fx_fusion.explain("flux")


def test_graph_breaks_keep_counts_and_paths():
    report = fx_fusion.explain(Stack(3, BrokenBlock), *block_inputs())
    assert [row.module for row in report.sites] == paths(3)
    assert all(row.fused for row in report.sites)


def test_paths_through_containers_and_methods():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleDict({"video": torch.nn.Sequential(Block())})

        def denoise(self, *args):
            return self.parts["video"][0](*args)

    report = fx_fusion.explain(Model().denoise, *block_inputs())
    assert report.sites[1].module == "parts.video.0.norm_q"


@pytest.mark.parametrize("block", [Block, BrokenBlock])
@pytest.mark.parametrize("how", ["whole", "by block"])
def test_compiled_models_are_explained_and_not_disturbed(block, how):
    model, args, counter = Stack(2, block), block_inputs(), CompileCounter()
    if how == "whole":
        model = torch.compile(model, backend=counter)
    else:
        for each in model.blocks:
            each.compile(backend=counter)
    want, compiles = model(*args), counter.frame_count

    report = fx_fusion.explain(model, *block_inputs(tokens=8))
    assert [row.module for row in report.sites] == paths(2)
    assert_close(model(*args), want)
    assert counter.frame_count == compiles


def test_it_leaves_no_compiled_code_and_no_dynamic_shapes_behind():
    model = Stack(1, BrokenBlock)
    for tokens in (4, 8):
        fx_fusion.explain(model, *block_inputs(tokens=tokens))
    graphs = []
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.compile(model, backend=lambda gm, _: graphs.append(gm) or gm)(*block_inputs())
    assert graphs and not any("Sym" in each.print_readable(False) for each in graphs)


def test_grad_mode_gets_a_reason_to_act_on():
    with torch.enable_grad(), fx_fusion.config.patch(training=False):
        report = fx_fusion.explain(Block(), *block_inputs())
    assert report.counts["norm_rope"] == 2
    assert all("torch.no_grad()" in row.reason for row in report.sites if row.kind == "norm_rope")


def test_the_model_runs_exactly_once():
    def model(x, cos, sin, calls):
        calls.append(torch.rand(()))
        return norm_rope(x.mul_(2), cos, sin)

    x, tables, calls = torch.ones(2, 6, 2, 16), blocks.tables(), []
    torch.manual_seed(1)
    with everywhere(strict=True, enabled=True):
        assert fx_fusion.explain(model, x, *tables, calls=calls).counts["norm_rope"] == 1
    drawn = [*calls, torch.rand(())]
    torch.manual_seed(1)
    assert drawn == [torch.rand(()), torch.rand(())] and x.eq(2).all()


@pytest.mark.parametrize("layers", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_wan_14b_on_the_meta_device(layers):
    import diffusers

    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(num_layers=layers).bfloat16()
        latents, text = torch.empty(1, 16, 21, 90, 160), torch.empty(1, 512, 4096)
        timestep = torch.empty(1)
    report = fx_fusion.explain(model, latents.bfloat16(), timestep, text.bfloat16())
    counts = {"norm_rope": 2 * layers, "norm_only": 2 * layers, "modulate": 2 * layers + 1}
    assert report.counts == counts | {"rope_only": 0}
    rotated = [row for row in report.sites if row.kind == "norm_rope"]
    assert all(row.fused and row.shape == (1, 75600, 5120) for row in rotated), report
    assert rotated[0].module == "blocks.0.attn1.norm_q"


class PartedBlock(Block):
    def forward(self, x, condition, cos, sin):
        q = self.norm_q(blocks.heads(self.out(x)))
        torch._dynamo.graph_break()
        return blocks.rope(q, cos, sin).flatten(2)


def test_a_break_is_listed_with_the_sites_that_it_parts():
    report = fx_fusion.explain(Stack(2, PartedBlock), *block_inputs())
    assert report.counts["norm_rope"] == 0
    assert [(row.module, row.kind, row.fused) for row in report.parted] == [
        (f"blocks.{number}.norm_q", "norm_rope", False) for number in range(2)
    ]
    explicit, loop = report.breaks
    line = inspect.getsourcelines(PartedBlock)[1] + 3
    assert explicit.source == f"test_explain.py:{line}" and "graph_break" in explicit.reason
    assert loop.source.startswith("blocks.py:") and "run eagerly" in loop.reason
    assert "not fused: a graph break parts it" in str(report) and explicit.source in str(report)
    data = json.loads(report.to_json())
    assert data["breaks"][0] == vars(explicit) and len(data["parted"]) == 2
    assert fx_fusion.explain(Stack(2, PartedBlock), *block_inputs()) == report


def test_a_break_between_sites_parts_none():
    report = fx_fusion.explain(BrokenBlock(), *block_inputs())
    assert (len(report.breaks), report.parted) == (1, ())


def test_it_says_so_if_the_graphs_cannot_be_joined(monkeypatch):
    monkeypatch.setattr("fx_fusion._torch.stitching.Stitcher.finish", lambda self: 1 / 0)
    with pytest.warns(UserWarning, match="cannot tell which sites .*: division by zero"):
        assert fx_fusion.explain(BrokenBlock(), *block_inputs()).breaks


@pytest.mark.slow
def test_a_group_offloaded_flux():
    from zoo import ZOO

    model, inputs = ZOO["flux"]("cpu", torch.bfloat16)
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    report = fx_fusion.explain(model, **inputs)
    assert report.breaks[0].source.startswith("group_offloading.py:")
    assert "torch.compiler.disable" in report.breaks[0].reason
    kinds = [row.kind for row in report.parted]
    assert (kinds.count("norm_rope"), kinds.count("linear_gelu")) == (6, 3), report


@pytest.mark.slow
def test_a_layerwise_cast_wan():
    from zoo import ZOO

    model, inputs = ZOO["wan"]("cpu", torch.bfloat16)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    report = fx_fusion.explain(model, **inputs)
    assert report.breaks[0].source.startswith("layerwise_casting.py:")
    assert any(each.source.startswith("transformer_wan.py:") for each in report.breaks), report
    assert ("blocks.0.ffn.net.0", "linear_gelu") in [(x.module, x.kind) for x in report.parted]
