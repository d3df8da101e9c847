"""What works with `backend="inductor"` works with ours."""

import copy
import pickle

import pytest
import torch
from blocks import (
    BATCH,
    TOKENS,
    WIDTH,
    Block,
    assert_close,
    block_inputs,
    check,
    heads,
    modulate,
    norm_rope,
    projection,
)
from harness import DEVICES, everywhere, ops_called
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering

import fx_fusion


@pytest.fixture(autouse=True)
def _fused_inference():
    counters.clear()
    with everywhere(), torch.no_grad():
        yield


def modulation(device="cpu"):
    return [torch.randn(BATCH, count, WIDTH, device=device) for count in (TOKENS, 1, 1)]


@pytest.mark.parametrize("device", DEVICES)
def test_cpp_wrapper_with_ops_of_no_one_and_two_results(device):
    block, weight = Block().to(device), projection(device)

    def model(x, condition, cos, sin):
        x = block(x, condition, cos, sin)
        x = modulate(x @ weight, x[:, :1], x[:, 1:2]) @ weight
        x, y = fx_fusion.ops.adaln(x, condition[:, None], residual=x * 2)
        return x + fx_fusion.ops.adaln(y)

    compiled = torch.compile(model, backend="fx_fusion", options={"cpp_wrapper": True})
    for _ in range(2):
        args = block_inputs(device)
        assert_close(compiled(*args), model(*args))
    assert {"adaln", "adaln_", "norm_rope_"} <= set(ops_called(compiled, *args))


def test_copies_of_a_compiled_module_share_its_code():
    compiled, x = torch.compile(torch.nn.LayerNorm(WIDTH), backend="fx_fusion"), modulation()[0]
    for each in (compiled, copy.deepcopy(compiled), copy.deepcopy(compiled)):
        assert_close(each(x), compiled._orig_mod(x))
    assert counters["stats"]["unique_graphs"] == 1
    backend = torch._dynamo.lookup_backend("fx_fusion")
    assert pickle.loads(pickle.dumps(backend)) is backend


def test_a_compiled_function_is_saved_and_loaded(tmp_path):
    args, path = modulation(), tmp_path / "modulate"
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(modulate, backend="fx_fusion", fullgraph=True)
        compiled.aot_compile((args, {})).save_compiled_function(str(path))
        with path.open("rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
    assert_close(loaded(*args), modulate(*args))
    assert ops_called(loaded, *args) == ["adaln"]


@pytest.mark.parametrize("backend", ["inductor", "fx_fusion"])
def test_a_model_that_calls_the_ops_starts_warm(backend):
    def model(x, scale, shift):
        return fx_fusion.ops.norm_rope(heads(fx_fusion.ops.adaln(x, scale, shift)))

    args = modulation()
    for hits in (0, 1):
        torch._dynamo.reset()
        assert_close(torch.compile(model, backend=backend)(*args), model(*args))
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits


@pytest.mark.parametrize("device", DEVICES)
def test_results_count_as_aligned_beside_an_unaligned_table(device, monkeypatch):
    def model(q, table):
        table = table.sin()
        return norm_rope(q, table[..., 1:17], table[..., 17:33]).sum(1)

    unaligned, generate = [], GraphLowering.codegen

    def spy(graph):
        unaligned.extend(set(graph.unaligned_buffers) - set(graph.graph_inputs))
        return generate(graph)

    monkeypatch.setattr(GraphLowering, "codegen", spy)
    q, table = heads(modulation(device)[0]), torch.randn(TOKENS, 1, 33, device=device)
    assert check(model, q.clone(), table).ops == ["norm_rope"]
    assert unaligned == []
