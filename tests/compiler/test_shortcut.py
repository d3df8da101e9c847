"""The launch in C, with a function that records its arguments in place of the driver."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import WIDTH, assert_close
from direct_on_cpu import direct_on_cpu, driver_call
from harness import everywhere, first_call, ops_called

from fx_fusion import ops
from fx_fusion._library.family import Plan
from fx_fusion._runtime import shortcut

driver = pytest.importorskip("cuda.bindings.driver")
pytest.importorskip("triton")

WORDS, OFFSETS = [0, 0, 7, 2**40], [32, -16]
SHAPE = {"gridDimX": 9, "gridDimZ": 1, "blockDimX": 64, "sharedMemBytes": 8, "numAttrs": 1}


def recording(status=0, current_stream=lambda device: 0):
    """The launch, and a list that gets the words, the stream and the shape of each."""
    config, calls = driver.CUlaunchConfig(), []
    for name, number in SHAPE.items():
        setattr(config, name, number)

    def start(words, address):
        own = driver.CUlaunchConfig(address)
        calls.append((words, int(own.hStream), {name: getattr(own, name) for name in SHAPE}))
        return status

    start.owner = config
    return driver_call(start, WORDS, config.getPtr(), current_stream).shortcut(OFFSETS), calls


def words_for(x, y):
    return [x.data_ptr() + 32, y.data_ptr() - 16, *WORDS[2:]]


def test_each_launch_has_its_own_addresses_and_stream():
    streams, pairs = [2**45, 0, 5], [tuple(torch.empty(2, 64)) for _ in range(3)]
    left = iter(streams)
    launch, calls = recording(current_stream=lambda device: next(left))
    assert all(map(launch, pairs))
    assert calls == [(words_for(*x), each, SHAPE) for x, each in zip(pairs, streams, strict=True)]


def test_it_declines_an_unaligned_tensor_and_another_count():
    x, (launch, calls) = torch.empty(64), recording()
    assert not any(map(launch, [(x, x[2:]), (x[1:], x), (x,), (x, x, x)]))
    assert calls == []


def test_it_reports_that_the_driver_refused():
    launch, calls = recording(status=700)
    assert (launch(tuple(torch.empty(2, 64))), len(calls)) == (False, 1)


def test_an_error_is_raised_before_the_launch():
    x, (launch, calls) = torch.empty(64), recording()
    with pytest.raises(AttributeError, match="data_ptr"):
        launch((x, None))
    assert calls == []


def test_it_keeps_no_reference():
    x, stream = torch.empty(64), 2**45
    launch, _ = recording(current_stream=lambda device: stream)
    before = sys.getrefcount(x), sys.getrefcount(stream)
    assert all(launch((x, x)) for _ in range(10))
    assert (sys.getrefcount(x), sys.getrefcount(stream)) == before


def test_threads_that_launch_at_once_keep_their_addresses():
    pairs = [tuple(torch.empty(2, 64)) for _ in range(4)]
    all_have_theirs = threading.Barrier(len(pairs), timeout=60)
    launch, calls = recording(current_stream=lambda device: all_have_theirs.wait())
    with ThreadPoolExecutor(len(pairs)) as pool:
        assert all(pool.map(launch, pairs))
    assert sorted(words for words, *_ in calls) == sorted(words_for(*pair) for pair in pairs)


@pytest.mark.parametrize(("has_a_compiler", "from_python"), [(True, 1), (False, 4)])
def test_only_the_first_launch_is_from_python_where_c_builds(
    has_a_compiler, from_python, monkeypatch, request
):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    if not has_a_compiler:
        monkeypatch.setattr("triton.runtime.build.compile_module_from_src", no_compiler)
        shortcut._extension.cache_clear()
        request.addfinalizer(shortcut._extension.cache_clear)
    slow, submit = [], Plan.submit
    monkeypatch.setattr(Plan, "submit", lambda *x: slow.append(x) or submit(*x))
    first, *others = torch.randn(3, 5, WIDTH)
    with direct_on_cpu(), everywhere():
        compiled, _ = first_call(lambda x: ops.adaln(x), first)
        for x in others:
            assert_close(compiled(x), ops.adaln(x))
        assert ops_called(compiled, first) == ["adaln"]  # a profile takes the same path
    assert len(slow) == from_python
