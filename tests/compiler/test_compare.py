"""`fx_fusion.compare`. On the CPU the clocks run too, but say nothing about speed."""

import contextlib
import json
import time

import pytest
import torch
from blocks import Block, BrokenBlock, Stack, assert_close, block_inputs, modulate
from harness import DEVICES
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

import fx_fusion
from fx_fusion._compare import timing
from fx_fusion._compare.clocks import Kernel, gpu_times
from fx_fusion._compare.compare import compare_backends
from fx_fusion._compare.compare import stock_inductor as inductor
from fx_fusion._compare.comparison import Column, Comparison
from fx_fusion._compare.snapshot import Snapshot


def eagerly(module, inputs):
    return module


def compare_eagerly(model, *args, second=eagerly, **kwargs):
    result = compare_backends({"first": eagerly, "second": second}, model, args, kwargs)
    return json.loads(result.to_json())


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_it_prints_and_returns_both_columns(device, capsys):
    x = torch.randn(2, 6, 32, device=device)
    result = fx_fusion.compare(modulate, x, scale=x[:, :1], shift=x[:, 1:2])
    printed, data = capsys.readouterr(), json.loads(result.to_json())
    assert printed.out == f"{result}\n" and "compiling with fx_fusion" in printed.err
    assert all(data[name]["from_eager"] < 1e-6 for name in ("inductor", "fx_fusion"))
    if device == "cpu":
        assert "Nothing was timed" in printed.out and data["fx_fusion"]["time_ms"] is None
    else:
        assert (
            "the host sets the pace" in printed.out
            and data["fx_fusion"].pop("gradients_from_eager") is None
        )
        assert None not in data["fx_fusion"].values()
        assert "None of fx_fusion's" not in printed.out


def test_only_our_column_fuses_even_while_enabled(without_codegen):
    with fx_fusion.config.patch(enabled=True):
        fx_fusion.compare(Block(), *block_inputs())
    assert without_codegen == [[], ["adaln", "norm_rope", "adaln"]]


def test_a_backend_can_meet_itself(without_codegen):
    compare_backends({"inductor": inductor, "again": inductor}, torch.sin, [torch.ones(2)], {})
    assert without_codegen == [[], []]


def test_a_wrong_result_shows_in_its_column():
    def wrong(module, inputs):
        return lambda *values: [1.5 * each for each in module(*values)]

    data = compare_eagerly(lambda x: (x + 1).log(), torch.tensor([-1.0, 3]), second=wrong)
    assert (data["first"]["from_eager"], data["second"]["from_eager"]) == (0, pytest.approx(0.5))


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
def test_a_training_step(device):
    model, (x, *rest) = Block().to(device), block_inputs(device)
    first = next(model.parameters())
    first.grad = before = torch.ones_like(first)
    with torch.no_grad():
        data = json.loads(fx_fusion.compare_training(model, x, *rest).to_json())
    assert 0 < data["fx_fusion"]["gradients_from_eager"] < 1e-3
    assert (data["fx_fusion"]["peak_mib"] is None) == (device == "cpu")
    assert data["compiled_share"] == 1 and not any("None of" in each for each in data["notes"])
    assert first.grad is before and before.eq(1).all()
    assert sum(each.grad is not None for each in model.parameters()) == 1


def test_a_wrong_gradient_shows_in_its_column():
    def wrong(module, inputs):
        return lambda *values: [x + (x - x.detach()) / 2 for x in module(*values)]

    x, backends = torch.ones(3, requires_grad=True), {"first": eagerly, "second": wrong}
    for function in (torch.sin, lambda x: (x.sin().sum(), x.cos())):
        data = json.loads(compare_backends(backends, function, [x], {}, trains=True).to_json())
        assert [data[name]["from_eager"] for name in backends] == [0, 0]
        assert [data[name]["gradients_from_eager"] for name in backends] == [0, pytest.approx(0.5)]
    with pytest.raises(ValueError, match="model: expected a result that needs a gradient"):
        fx_fusion.compare_training(torch.sin, torch.ones(3))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.history = nn.Linear(4, 4), []
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x.mul_(2)
        self.history.append(x)
        self.last = self.linear(self.total) + torch.rand(4) * len(self.history)
        return self.last, self.total


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("in_a_closure", [False, True])
def test_each_call_starts_from_the_given_state(mode, in_a_closure):
    with mode():
        model, x = Stateful(), torch.ones(4)
        rng, attributes = torch.get_rng_state(), dict(vars(model))
        data = compare_eagerly((lambda x: model(x)) if in_a_closure else model, x)
    assert data["first"]["from_eager"] == data["second"]["from_eager"] == 0
    assert vars(model) == attributes and model.history == [] and not model.total.any()
    assert x.eq(1).all() and torch.get_rng_state().equal(rng)


def test_a_failure_leaves_the_state_as_it_was():
    def model(x):
        raise KeyError(x.add_(1))

    with pytest.raises(KeyError):
        fx_fusion.compare(model, x := torch.zeros(2))
    assert not x.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_kv_cache_is_put_back(kind):
    import transformers
    from zoo import ZOO

    model, inputs = ZOO["qwen3"]("cpu", torch.float32)
    size = {"max_cache_len": 64} if kind == "StaticCache" else {}
    cache = getattr(transformers, kind)(config=model.config, **size)
    inputs = {"input_ids": inputs["input_ids"], "past_key_values": cache, "use_cache": True}
    model(**inputs)
    length, keys = int(cache.get_seq_length()), cache.layers[0].keys.clone()
    assert compare_eagerly(model, **inputs)["second"]["from_eager"] < 1e-6
    assert cache.get_seq_length() == length and cache.layers[0].keys.equal(keys)


def test_weights_are_not_copied():
    model = Stateful()
    model.alias = model.linear.weight.detach()
    assert [len(copy) for _, copy in Snapshot(model)._values] == [model.total.nbytes]


@pytest.mark.parametrize("block", [Block, BrokenBlock])
@pytest.mark.parametrize("how", ["whole", "in place", "wrapped", "forward"])
def test_blocks_are_compiled_once_and_the_users_code_stays(block, how, capsys):
    model, args, theirs, ours = Stack(3, block), block_inputs(), CompileCounter(), CompileCounter()
    model._repeated_blocks = [block.__name__]
    for index, each in enumerate(model.blocks):
        if how == "in place":
            each.compile(backend=theirs)
        elif how == "wrapped":
            model.blocks[index] = torch.compile(each, backend=theirs)
        elif how == "forward":
            each.forward = torch.compile(each.forward, backend=theirs)
    model = torch.compile(model, backend=theirs) if how == "whole" else model
    want, compiles = model(*args), theirs.frame_count

    compare_eagerly(model, *block_inputs(tokens=8), second=ours)
    assert "compiled by its 3 blocks" in capsys.readouterr().out
    assert ours.frame_count == 1 if block is Block else 2 <= ours.frame_count <= 3
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(model(*args), want)
    assert theirs.frame_count == compiles


def test_bad_input():
    with pytest.raises(TypeError, match="model: expected a module or a function, got str"):
        fx_fusion.compare("flux")
    with pytest.raises(ValueError, match=r"model: expected .* CUDA device or the CPU, got meta"):
        fx_fusion.compare(torch.sin, torch.ones(2, device="meta"))


@pytest.mark.parametrize("can_repeat", [False, True])
def test_the_two_take_turns(can_repeat, monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE_SECONDS", 0.01)
    log = []

    def turn(name, seconds):
        @contextlib.contextmanager
        def entered():
            log.append(calls := [])
            yield lambda: (calls.append(name), time.sleep(seconds), torch.ones(1))

        return entered

    slow, fast = timing.time_in_turns([turn("a", 0.004), turn("b", 0)], "cpu", can_repeat)
    assert "".join(calls[0] for calls in log[:8]) == "abbaabba"
    assert (max(map(len, log)) > 1) == can_repeat
    assert min(slow.samples_ms) >= 4 > min(fast.samples_ms) and slow.host_ms >= 4 and slow.kernels


def timed(name, samples, busy=1.0, glue="fx_fusion_adaln"):
    shares = {"nvjet_tst": 700, "flash_fwd": 200, glue: 100}
    kernels = [Kernel(us * busy * samples[0], 1, kernel) for kernel, us in shares.items() if busy]
    return Column(name, 2.0, 1e-3, timing.Timing(tuple(samples), kernels, 3.0, 100.0))


@pytest.mark.parametrize(
    ("ours", "notes"),
    [
        (timed("fx_fusion", [9] * 8), ["10.0% less time than inductor"]),
        (timed("fx_fusion", [11] * 8), ["10.0% more time than inductor"]),
        (timed("fx_fusion", [9.95] * 8), ["No difference: 0.5%"]),
        (timed("fx_fusion", [10, 8, 11, 9] * 2), ["No difference: 5.0%"]),
        (timed("fx_fusion", [9] * 8, busy=0.5), ["less time", "the host sets the pace"]),
        (timed("fx_fusion", [9] * 8, busy=0), ["less time", "saw no kernels"]),
        (timed("fx_fusion", [9] * 8, glue="triton_poi"), ["less time", "explain says why"]),
    ],
)
def test_the_notes(ours, notes):
    result = Comparison("H200", 0, timed("inductor", [10] * 8), ours)
    data = json.loads(result.to_json())
    assert all(
        part in note and note in str(result)
        for part, note in zip(notes, data["notes"], strict=True)
    )
    split = [data["inductor"][f"{kind}_ms"] for kind in ("time", "matmul", "attention", "glue")]
    assert split == [10, 7, 2, 1]


def test_an_early_launch_counts_from_the_end_of_the_kernel_before_it():
    def kernel(stream, start, end):
        return FunctionEvent(
            0, "kernel", 0, start, end, device_type=DeviceType.CUDA, device_resource_id=stream
        )

    events = [kernel(7, 20, 53), kernel(7, 0, 50), kernel(8, 30, 40), kernel(7, 60, 62)]
    assert [us for _, us in gpu_times(events)] == [50, 3, 10, 2]
