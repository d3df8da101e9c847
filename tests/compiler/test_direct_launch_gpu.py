"""Launches from generated code, wherever the caller may be: threads, streams, graphs, contexts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import Block, assert_close, block_inputs
from harness import run_compiled
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from fx_fusion import ops

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def chain(x, scale):
    """Our kernels and nothing else, so that no library sets anything up for them."""
    return ops.adaln(ops.adaln(x, scale), shift=scale)


def chain_inputs(tokens=67, width=256):
    return torch.randn(tokens, width, device="cuda"), torch.randn(width, device="cuda")


def compiled_chain(*args):
    compiled = torch.compile(chain, backend="fx_fusion")
    compiled(*args)
    return compiled


def test_the_kernels_keep_their_names_in_a_profile():
    args = chain_inputs()
    assert run_compiled(chain, *args).code.count(".launch(") == 2
    compiled = compiled_chain(*args)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        compiled(*args)
        torch.cuda.synchronize()
    assert [event.name for event in trace.events()].count("fx_fusion_adaln") == 2


def test_new_threads_on_streams_of_their_own():
    each_thread = [chain_inputs() for _ in range(8)]
    compiled, start = compiled_chain(*each_thread[0]), threading.Barrier(len(each_thread))
    torch.cuda.synchronize()

    @torch.no_grad()
    def work(args):
        start.wait(timeout=60)
        first = compiled(*args)  # the thread's first use of CUDA
        with torch.cuda.stream(torch.cuda.Stream()):
            return [first, *(compiled(*args) for _ in range(49))]

    with ThreadPoolExecutor(len(each_thread)) as pool:
        results = list(pool.map(work, each_thread))
    torch.cuda.synchronize()
    for got, args in zip(results, each_thread, strict=True):
        assert_close(got, [chain(*args)] * 50)


def test_first_use_of_a_size_and_of_a_kernel_during_capture():
    x, scale = chain_inputs(width=264)
    torch._dynamo.mark_dynamic(x, 0)
    compiled, graph = compiled_chain(x, scale), torch.cuda.CUDAGraph()
    x = torch.randn(33, 264, device="cuda")
    scale = torch.randn(265, device="cuda")[1:]  # if Inductor does not copy it, a new kernel
    with torch.compiler.set_stance("fail_on_recompile"), torch.cuda.graph(graph):
        got = compiled(x, scale)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(got, chain(x, scale))


def test_partitions_of_a_cuda_graph_with_symbolic_sizes():
    def model(x, scale):
        total, normed = ops.adaln(x, scale, residual=x * 2)
        return ops.adaln(normed.cpu().sin().cuda(), scale, residual=total)[1]

    counters.clear()
    options = {"triton.cudagraphs": True, "graph_partition": True}
    compiled = torch.compile(model, backend="fx_fusion", dynamic=True, options=options)
    for tokens in (7, 7, 7, 9, 9, 9, 7):
        args = chain_inputs(tokens)
        assert_close(compiled(*args).clone(), model(*args))
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_green_context_fares_as_under_inductor():
    from cuda.bindings import driver
    from torch.cuda.green_contexts import GreenContext

    x, scale = chain_inputs()
    ours, stock = compiled_chain(x, scale), torch.compile(lambda x, scale: x * scale)
    stock(x, scale)
    late, want = torch.zeros_like(x), chain(x, scale)
    try:
        green = GreenContext.create(num_sms=16, device_id=0)
    except RuntimeError as error:
        pytest.skip(f"no green contexts: {error}")

    def within_green(function, *, is_late):
        late.zero_()
        torch.cuda.synchronize()
        green.set_context()
        entered = driver.cuCtxGetCurrent()[1]
        try:
            torch.cuda._sleep(10**8)  # on any other stream, the kernel would read the zeros
            late.copy_(x)
            if not is_late:
                torch.cuda.synchronize()
            return function(late, scale), int(driver.cuCtxGetCurrent()[1])
        finally:
            driver.cuCtxSetCurrent(entered)  # Inductor's code sets the device, which leaves it
            green.pop_context()
            torch.cuda.synchronize()

    for is_late in (False, True):
        got, context = within_green(ours, is_late=is_late)
        stock_got, stock_context = within_green(stock, is_late=is_late)
        assert context == stock_context
        # Once out of the context, Inductor's own kernels do not wait for it either.
        if not is_late or torch.equal(stock_got, x * scale):
            assert_close(got, want)


def test_a_second_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:1", "cuda:0"):
        model, args = Block().to(device), block_inputs(device)
        compiled = run_compiled(model, *args)
        assert compiled.code.count(".launch(") == 3
        assert_close(compiled.output, model(*args))
        assert torch.cuda.current_device() == 0


def test_peak_memory_is_no_more_than_through_the_dispatcher(monkeypatch):
    model, args = Block().cuda(), block_inputs("cuda", tokens=1024)

    def peak():
        torch._dynamo.reset()
        compiled = torch.compile(model, backend="fx_fusion", options={"fx_graph_cache": False})
        compiled(*args)
        resident = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        compiled(*args)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - resident

    direct = peak()
    monkeypatch.setattr("fx_fusion._torch.lowering._DIRECT_DEVICES", ())
    assert direct <= peak()
