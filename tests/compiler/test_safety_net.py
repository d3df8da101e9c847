"""An error of ours ends in stock Inductor and one warning, or under `strict` in that error."""

import warnings

import pytest
import torch
from blocks import Block, assert_close, block_inputs
from harness import Compiled, everywhere
from torch._inductor.utils import run_and_get_code

import fx_fusion

FAULTS = {
    "recognising": "fx_fusion.patterns.norm.norms.mean_in",
    "rewriting": "fx_fusion._fusions.builder.refresh_views",
    "tidying": "fx_fusion._compiler.rewrite.rejoined",
    "going in place": "fx_fusion._compiler.inplace.refresh_views",
    "lowering": "fx_fusion._inductor.lowering._laid_out",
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


@pytest.mark.parametrize("fault", ["recognising", "going in place", "lowering"])
def test_the_backend_starts_over_with_stock_inductor(fault, monkeypatch):
    plant(monkeypatch, fault)
    ops, messages = compiled_with_warnings(backend="fx_fusion")
    assert ops == []
    assert_names_the_site(messages)


@pytest.mark.parametrize("fault", ["rewriting", "tidying", "going in place"])
def test_with_options_the_pass_puts_the_graph_back(fault, monkeypatch):
    plant(monkeypatch, fault)
    ops, messages = compiled_with_warnings(options=fx_fusion.options())
    assert ops == ["adaln", "norm_rope", "adaln"] * (fault == "going in place")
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
