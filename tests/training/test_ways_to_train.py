"""Checkpointing, autocast, changing sizes and the ways to turn the fusions on."""

import copy
from functools import partial

import pytest
import torch
from blocks import WIDTH, Block, Stack, assert_close, block_inputs, modulate
from harness import DEVICES, Compiled, everywhere, ops_called, relative_error
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils import checkpoint
from trained import Graphs, step

import fx_fusion
from fx_fusion._fusions.adaln.fusion import AdaLNFusion

KERNELS = ["adaln_backward", "norm_rope_backward", "adaln_backward"]


def assert_trains_like_eager(compiled, model, args):
    weights = list(model.parameters())
    assert_close(step(compiled, args, weights), step(model, args, weights))


def kernels_of(compiled, model, args):
    """Our backward kernels in the code that a first step generates."""
    _, sources = run_and_get_code(partial(assert_trains_like_eager, compiled, model, args))
    return [op for op in Compiled(None, "\n".join(sources)).ops if op.endswith("_backward")]


def _save_matmuls():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": False},
        {"use_reentrant": True},
        {"use_reentrant": False, "context_fn": _save_matmuls},
    ],
    ids=["plain", "reentrant", "selective"],
)
def test_checkpointed_blocks_are_fused_again_in_the_backward(options):
    model, args, graphs = Stack(2), block_inputs(), Graphs()

    def checkpointed(x, *others):
        for block in model.blocks:
            x = checkpoint.checkpoint(block, x, *others, **options)
        return x

    assert_trains_like_eager(
        torch.compile(checkpointed, backend=graphs, fullgraph=True), model, args
    )
    assert graphs.kernels == KERNELS * 2
    assert graphs.backward.count("norm_rope") == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_within_a_checkpoint(reentrant):
    model, (x, *others), graphs = Block(), block_inputs(), Graphs()
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend=graphs)
    for _ in range(2):  # the gradients accumulate
        for run in (partial(checkpoint.checkpoint, compiled, use_reentrant=reentrant), eager):
            run(x.requires_grad_(), *others).square().mean().backward()
    assert_close(*([each.grad for each in m.parameters()] for m in (model, eager)))
    assert graphs.kernels == KERNELS


@pytest.mark.parametrize("where", ["around", "within"])
def test_float32_weights_under_autocast(where):
    model, args, graphs = Block(), block_inputs(tokens=40), Graphs()
    weights, autocast = list(model.parameters()), partial(torch.autocast, "cpu")

    def within(*args):
        with autocast():
            return checkpoint.checkpoint(model, *args, use_reentrant=False)

    compiled = torch.compile(within if where == "within" else model, backend=graphs, fullgraph=True)
    got = step(compiled if where == "within" else autocast()(compiled), args, weights)
    eager, exact = step(autocast()(model), args, weights), step(model, args, weights)
    assert graphs.kernels == KERNELS
    assert relative_error(got, exact) <= 1.1 * relative_error(eager, exact)


def test_weights_that_are_attributes_of_the_graph():
    model, graphs = Block(), Graphs()
    with torch._dynamo.config.patch(install_free_tensors=True):
        assert_trains_like_eager(torch.compile(model, backend=graphs), model, block_inputs())
    assert graphs.kernels == KERNELS


def test_inference_is_not_probed(monkeypatch):
    monkeypatch.setattr("fx_fusion._autograd.probing.trace", pytest.fail)
    (x, *_), table, graphs = block_inputs(), torch.nn.Parameter(torch.randn(2, WIDTH)), Graphs()
    with torch.no_grad():
        torch.compile(lambda: modulate(x, *table), backend=graphs)()
    assert graphs.forward == ["adaln"]


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_python_floats_that_are_inputs_of_the_graph(is_checkpointed):
    def block(x, scale, eps, gain):
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
        return (normed * (1 + scale) + scale).sin() * gain + eps

    def model(x, scale, eps, gain):
        return checkpoint.checkpoint(block, x, scale, eps, gain, use_reentrant=False)

    graphs, run = Graphs(), model if is_checkpointed else block
    compiled = torch.compile(run, backend=graphs, dynamic=True, fullgraph=True)
    x, scale = (torch.randn(3, tokens, WIDTH, requires_grad=True) for tokens in (5, 1))
    compiles = []
    for eps, gain in ((0.25, 2.0), (0.25, 0.5), (4.0, 0.5)):
        both = (partial(each, eps=eps, gain=gain) for each in (compiled, run))
        assert_close(*(step(each, (x, scale)) for each in both))
        compiles.append(len(graphs.kernels))
    assert compiles == [1, 1, 2]  # only the site's own number is pinned


@pytest.mark.slow
def test_dynamos_restart_for_a_pinned_float_is_no_failure():
    def model(x, scale, eps):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 + scale)

    compiled = torch.compile(model, backend="fx_fusion", dynamic=True)
    x, scale = (torch.randn(3, tokens, WIDTH, requires_grad=True) for tokens in (5, 1))
    with everywhere():
        assert_close(compiled(x, scale, 0.25), model(x, scale, 0.25))
        assert ops_called(compiled, x, scale, 0.25) == ["adaln"]


def test_token_counts_change_without_a_recompile():
    model, graphs = Block(), Graphs()
    compiled = torch.compile(model, backend=graphs)
    for tokens in (18, 32, 33, 7, 70):
        assert_trains_like_eager(compiled, model, block_inputs(tokens=tokens))
    assert graphs.count == 2 and graphs.kernels == KERNELS * 2


@pytest.mark.parametrize("device", DEVICES)
def test_the_backend_and_then_its_warm_cache(device):
    model, args = Block().to(device), block_inputs(device)
    for hits in (0, 1):
        torch._dynamo.reset()
        counters.clear()
        with everywhere():
            assert kernels_of(torch.compile(model, backend="fx_fusion"), model, args) == KERNELS
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits


@pytest.mark.slow
@pytest.mark.parametrize("way", ["enabled", "options", "off"])
def test_the_other_ways_and_the_flag(way):
    model, args = Block(), block_inputs()
    with everywhere(enabled=way != "options", training=way != "off"):
        compiled = torch.compile(model, options=fx_fusion.options() if way == "options" else None)
        assert kernels_of(compiled, model, args) == ([] if way == "off" else KERNELS)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_a_failure_half_way_leaves_stock_inductor_the_graph_as_it_came(strict, monkeypatch):
    emit, calls = AdaLNFusion.emit, []

    def fails_the_second_time(*args):
        calls.append(emit(*args))
        return calls[-1] if len(calls) == 1 else 1 / 0

    monkeypatch.setattr(AdaLNFusion, "emit", fails_the_second_time)
    model, args = Block(eps=1e-5), block_inputs()  # one that no other test has cached
    outcome = (
        pytest.raises(Exception, match="division by zero")
        if strict
        else pytest.warns(match="fx_fusion failed")
    )
    with everywhere(strict=strict), outcome:
        assert kernels_of(torch.compile(model, backend="fx_fusion"), model, args) == []


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_gradients_repeat_bit_for_bit(mode):
    """The math attention has no atomics."""
    model, args = Block().cuda(), block_inputs("cuda", tokens=1000)
    compiled, found = torch.compile(model, backend="fx_fusion", mode=mode), []
    with everywhere(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            found.append([x.clone() for x in step(compiled, args, list(model.parameters()))[1]])
        assert relative_error(found[0], step(model, args, list(model.parameters()))[1]) < 1e-4
    for again in found[1:]:
        torch.testing.assert_close(again, found[0], rtol=0, atol=0)
