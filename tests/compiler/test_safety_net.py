"""An error of ours ends in stock Inductor and one warning, or under `strict` in that error."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from blocks import Block, assert_close, block_inputs
from direct_on_cpu import directly, driver_call
from harness import DEVICES, Compiled, everywhere
from torch._inductor.utils import run_and_get_code
from torch._inductor.virtualized import V
from trained import step

import fx_fusion
from fx_fusion._doctor import check_kernels
from fx_fusion._library.family import OPS, Plan
from fx_fusion._runtime import nvrtc, refusals

FAULTS = {
    "recognising": "fx_fusion.patterns.norm.norms.mean_in",
    "rewriting": "fx_fusion._fusions.builder.refresh_views",
    "tidying": "fx_fusion._compiler.rewrite.rejoined",
    "proving": "fx_fusion._compiler.ownership._is_part_of",
    "lowering": "fx_fusion._torch.lowering._laid_out",
}


@pytest.fixture(autouse=True)
def _passes_run():
    uncached = torch._inductor.config.patch(fx_graph_cache=False)
    with everywhere(), torch.no_grad(), uncached:
        yield


def plant(monkeypatch, fault):
    def fail(*_, **__):
        raise IndexError("planted")

    monkeypatch.setattr(FAULTS[fault], fail)


def compiled_with_warnings(**options):
    model, args = Block(), block_inputs()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        output, (*_, code) = run_and_get_code(torch.compile(model, **options), *args)
    assert_close(output, model(*args))
    messages = [str(each.message) for each in caught if "fx_fusion" in str(each.message)]
    return Compiled(output, code).ops, messages


def assert_names_the_site(messages):
    (message,) = messages
    assert "IndexError: planted" in message and "(blocks.py:" in message


@pytest.mark.parametrize("fault", ["recognising", "proving", "lowering"])
def test_the_backend_starts_over_with_stock_inductor(fault, monkeypatch):
    plant(monkeypatch, fault)
    ops, messages = compiled_with_warnings(backend="fx_fusion")
    assert ops == []
    assert_names_the_site(messages)


@pytest.mark.parametrize("fault", ["rewriting", "tidying", "proving"])
def test_with_options_the_pass_puts_the_graph_back(fault, monkeypatch):
    plant(monkeypatch, fault)
    ops, messages = compiled_with_warnings(options=fx_fusion.options())
    assert ops == ["adaln", "norm_rope", "adaln"] * (fault == "proving")
    assert_names_the_site(messages)


def test_a_users_own_pass_still_runs(monkeypatch):
    plant(monkeypatch, "rewriting")
    seen = []
    options = {"post_grad_custom_post_pass": seen.append}
    assert compiled_with_warnings(backend="fx_fusion", options=options)[0] == []
    assert len(seen) == 1


@pytest.mark.parametrize("fault", ["rewriting", "lowering"])
def test_strict_raises(fault, monkeypatch):
    plant(monkeypatch, fault)
    with everywhere(strict=True), pytest.raises(Exception, match="planted"):
        compiled_with_warnings(backend="fx_fusion")


def test_the_tests_do_not_let_the_net_catch_anything(monkeypatch):
    plant(monkeypatch, "recognising")
    with pytest.raises(Exception, match="planted"):
        torch.compile(Block(), options=fx_fusion.options())(*block_inputs())


def test_an_error_that_is_not_ours_is_raised_as_it_is():
    def theirs(graph):
        raise KeyError("their own")

    with pytest.raises(Exception, match="their own"):
        compiled_with_warnings(backend="fx_fusion", options={"post_grad_custom_post_pass": theirs})


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(UserWarning, match=match) as caught:
        yield
    assert sum("fx_fusion" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["backend", "enabled"])
def test_a_backward_that_cannot_be_lowered_starts_over_by_itself(device, way, monkeypatch):
    def fail_in_a_backward(node, args, **_):
        if V.graph.is_backward:
            raise IndexError("planted")
        return args

    monkeypatch.setattr(FAULTS["lowering"], fail_in_a_backward)
    model, args = Block().to(device), block_inputs(device)
    compiled = torch.compile(model, backend="fx_fusion" if way == "backend" else "inductor")
    weights = list(model.parameters())
    with torch.enable_grad(), everywhere(enabled=way == "enabled"), one_warning("planted"):
        assert_close(step(compiled, args, weights), step(model, args, weights))


@pytest.fixture
def _no_kernel_yet(monkeypatch):
    from fx_fusion._runtime import driver

    monkeypatch.setattr(refusals, "_has_warned", False)
    monkeypatch.setattr(driver, "_load", driver._load.__wrapped__)
    for op in OPS.values():
        monkeypatch.setattr(op, "_plans", type(op._plans)(op._plans._make))


@pytest.mark.usefixtures("_no_kernel_yet")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("refuser", ["nvrtc", "driver"])
def test_a_kernel_that_is_refused_gives_way_to_its_reference(device, refuser, monkeypatch):
    """The CPU is given the real launcher, which finds no driver or no device."""

    def refuse(*_):
        raise RuntimeError("planted")

    model, args, launcher = Block().to(device), block_inputs(device), Plan.launcher
    if device == "cuda":
        monkeypatch.setattr(nvrtc, "build", refuse if refuser == "nvrtc" else lambda *_: b"junk")
    elif refuser == "nvrtc":
        monkeypatch.setattr(nvrtc, "arch_of", refuse)
    else:
        monkeypatch.setattr("fx_fusion._runtime.driver.Launcher", lambda *_: Refusing())
    compiled, weights = torch.compile(model, backend="fx_fusion"), list(model.parameters())
    with directly(device), mock.patch.object(Plan, "launcher", launcher), one_warning("plain Py"):
        for _ in range(2):
            assert_close(compiled(*args), model(*args))
        with torch.enable_grad():
            assert_close(step(compiled, args, weights), step(model, args, weights))


class Refusing:
    def submit(self, pointers):
        raise RuntimeError("planted")

    def driver_call(self):
        return driver_call(lambda words, config: 1, [0] * 64)


@pytest.mark.gpu
@pytest.mark.usefixtures("_no_kernel_yet")
def test_a_refused_kernel_in_a_cuda_graph_and_in_the_doctor(monkeypatch):
    monkeypatch.setattr(nvrtc, "build", lambda *_: b"junk")
    assert not check_kernels("cuda")
    model, args = Block().cuda(), block_inputs("cuda")
    compiled = torch.compile(model, backend="fx_fusion", mode="reduce-overhead")
    with one_warning("plain PyTorch"):
        for _ in range(3):
            assert_close(compiled(*args), model(*args))
