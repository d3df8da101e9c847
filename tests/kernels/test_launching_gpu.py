"""Streams, threads, devices and CUDA graphs.

The values of an ordinary call are checked elsewhere, so these tests compare bits with one.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

from fx_fusion import ops
from fx_fusion._runtime import nvrtc

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
BUSY_CYCLES = 100_000_000  # tens of milliseconds: far longer than the host takes to launch


def new(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


class NormRope:
    @staticmethod
    def arguments(tokens=67, width=128):
        q, k = new(2, 2, tokens, 12, width)
        return [q, k, new(12 * width), new(tokens, width), new(tokens, width)]

    @staticmethod
    def call(q, k, weight, cos, sin):
        return ops.norm_rope(q, k, rope=(cos, sin), norm="across_heads", q_weight=weight)


class AdaLN:
    @staticmethod
    def arguments(tokens=67, width=128):
        x, residual = new(2, 2, tokens, 12 * width)
        return [x, residual, new(12 * width), new(2, 1, 12 * width), new(2, 1, 12 * width)]

    @staticmethod
    def call(x, residual, weight, gate, scale):
        return ops.adaln(x, scale, weight=weight, residual=residual, gate=gate)


class Quantise:
    @staticmethod
    def arguments(tokens=67, width=128):
        x, gate, other, residual = new(4, 2, tokens, 12 * width)
        return [x, gate, new(12 * width), other, residual]

    @staticmethod
    def call(x, gate, scale, other, residual):
        static = ops.quantise(x, activation="silu", gate=gate, scale=scale)[0]
        total, codes, scales = ops.adaln(other, residual=residual, quantise=torch.int8)
        return static.view(torch.int8), total, codes, scales


@pytest.fixture(params=[NormRope, AdaLN, Quantise])
def op(request):
    return request.param


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_green_context(op):
    """It has a default stream of its own, which the primary context's does not wait for."""
    arguments = op.arguments()
    want = op.call(*arguments)
    late = [torch.zeros_like(tensor) for tensor in arguments]
    op.call(*late)
    torch.cuda.synchronize()
    green = GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        torch.cuda._sleep(BUSY_CYCLES)
        for target, source in zip(late, arguments, strict=True):
            target.copy_(source)
        got = op.call(*late)
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert_same(got, want)


def test_a_side_stream(op):
    arguments = op.arguments()
    want = op.call(*arguments)
    late = [torch.zeros_like(tensor) for tensor in arguments]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        op.call(*late)  # allocates now, since cudaMalloc might wait for the stream later
        torch.cuda._sleep(BUSY_CYCLES)  # on any other stream, the kernel would read the zeros
        for target, source in zip(late, arguments, strict=True):
            target.copy_(source)
        got = op.call(*late)
    torch.cuda.synchronize()
    assert_same(got, want)


@pytest.mark.parametrize("index", range(5))
def test_an_argument_written_by_the_kernel_just_before(op, index):
    arguments = op.arguments()
    values = [torch.randn_like(arguments[index]) for _ in range(20)]
    wanted = [op.call(*arguments[:index], value, *arguments[index + 1 :]) for value in values]
    torch.cuda._sleep(BUSY_CYCLES)  # so that the launches queue up and run back to back
    results = []
    for value in values:
        torch.mul(value, 1, out=arguments[index])  # a kernel, where copy_ would be a memcpy
        results.append(op.call(*arguments))
    assert_same(results, wanted)


def test_a_weight_written_by_our_own_kernel_just_before(op):
    first, second, weight, *rest = op.arguments()
    want = op.call(first, second, ops.adaln(weight[None])[0], *rest)
    ops.adaln_(weight.clone()[None])  # compiles it
    torch.cuda._sleep(BUSY_CYCLES)
    ops.adaln_(weight[None])
    assert_same(op.call(first, second, weight, *rest), want)


@pytest.mark.parametrize("index", range(5))
def test_an_argument_on_the_cpu_is_an_error(op, index):
    arguments = op.arguments()
    op.call(*arguments)
    arguments[index] = arguments[index].cpu()
    with pytest.raises(ValueError, match="expected device"):
        op.call(*arguments)


def test_a_second_gpu(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = op.arguments()
    moved = [tensor.to("cuda:1") for tensor in arguments]
    got = op.call(*moved)
    assert torch.cuda.current_device() == 0
    with torch.cuda.device(1):
        assert_same(got, op.call(*moved))
    torch.testing.assert_close(got[0].to("cuda:0"), op.call(*arguments)[0])
    with pytest.raises(ValueError, match="expected device"):
        op.call(*arguments[:2], *moved[2:])


@pytest.mark.parametrize("compiled_before", [True, False])
def test_the_first_cuda_call_of_a_thread(compiled_before):
    # In place, so that not even an allocation gives the thread a context first.
    x = new(3, 1400 + 8 * compiled_before)
    want = x.clone()
    if compiled_before:
        ops.adaln_(x.clone())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.adaln_, x).result()
    assert_same(x, ops.adaln_(want))


def test_several_threads_at_once(op):
    # One layout for all, so that they share a launcher, and a width that is not compiled yet.
    each_thread = [op.arguments(width=104) for _ in range(8)]
    torch.cuda.synchronize()
    start = threading.Barrier(len(each_thread))

    def work(arguments):
        start.wait(timeout=60)
        with torch.cuda.stream(torch.cuda.Stream()):
            return [op.call(*arguments) for _ in range(50)]

    with ThreadPoolExecutor(len(each_thread)) as pool:
        results = list(pool.map(work, each_thread))
    torch.cuda.synchronize()
    for got, arguments in zip(results, each_thread, strict=True):
        assert_same(got, [op.call(*arguments)] * 50)


@pytest.mark.parametrize("compiled_before", [True, False])
def test_manual_graph_capture(op, compiled_before):
    width = 128 if compiled_before else 88
    static = op.arguments(width=width)
    if compiled_before:
        op.call(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = op.call(*static)
    for _ in range(2):
        arguments = op.arguments(width=width)
        want = op.call(*arguments)  # also gives the launcher other addresses than the graph's
        for target, source in zip(static, arguments, strict=True):
            target.copy_(source)
        graph.replay()
        assert_same(got, want)


def bytes_of(tensors):
    return torch.cat([each.flatten().view(torch.uint8) for each in tensors])


def test_a_thousand_replays_give_identical_bits(op):
    arguments = op.arguments(tokens=1031)
    want = bytes_of(op.call(*arguments))
    differences = torch.zeros((), dtype=torch.int64, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = op.call(*arguments)
    for _ in range(1000):
        for result in got:
            result.zero_()
        graph.replay()
        differences += (bytes_of(got) != want).sum()
    assert differences.item() == 0


@pytest.mark.parametrize("shape", [(3, 1024), (40000, 1024), (40000, 3072)], ids=str)
def test_a_launch_that_starts_early_still_waits_for_the_one_before(shape):
    start, shift = new(*shape), new(shape[1])

    def chain(between):
        x = start
        for _ in range(8):  # the first block reads what the last blocks before it wrote
            x = ops.adaln(x, shift=shift, residual=x[-1].expand_as(x))[1]
            between()
        return x

    want = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, want)


def test_a_new_token_count_compiles_no_new_kernel(op, monkeypatch):
    builds, build = [], nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda *args: builds.append(args) or build(*args))
    for tokens in (67, 1, 2, 128, 4099):
        op.call(*op.arguments(tokens, width=56))  # a width that no other test has loaded
    assert len(builds) == (2 if op is Quantise else 1)  # it calls two ops
