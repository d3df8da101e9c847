"""Our phases show in our log, and in torch's own counters, timings and dumps."""

import logging

import torch
from blocks import BATCH, TOKENS, WIDTH, modulate
from harness import everywhere
from test_bias_gradients import gated, gated_arguments
from torch._dynamo.utils import compilation_time_metrics, counters
from trained import check

import fx_fusion
from fx_fusion._torch import observers


def test_each_rewrite_is_counted_timed_dumped_and_reported(monkeypatch):
    dumps = {}

    def dump(_, metadata_fn, payload_fn):
        dumps[metadata_fn()["name"]] = payload_fn()

    monkeypatch.setattr(observers, "trace_structured", dump)
    counters.clear()
    check(gated, *gated_arguments())
    ours = {name: count for name, count in counters["inductor"].items() if "fx_fusion" in name}
    assert ours == {"fx_fusion_modulate": 1, "fx_fusion_bias_sum": 1}
    assert "fx_fusion.adaln" in dumps["after_fx_fusion_before_autograd"]
    assert "fx_fusion.sum_runs" in dumps["after_fx_fusion_sinks"]
    phases = "before_autograd", "sources", "gradients", "sinks", "totals", "layers", "sites"
    assert {f"pass.fx_fusion_{each}" for each in phases} <= compilation_time_metrics.keys()

    rows = fx_fusion.explain(gated, *gated_arguments()).sites
    assert ("bias_sum", "backward", True) in [(x.kind, x.direction, x.fused) for x in rows]


def test_loading_the_backend_patches_nothing():
    before = dict(vars(torch._TorchCompileWrapper))
    with everywhere():
        torch.compile(modulate, backend="fx_fusion")(*torch.randn(3, BATCH, TOKENS, WIDTH))
    assert dict(vars(torch._TorchCompileWrapper)) == before
    assert before["__call__"].__module__ == "torch"


def test_the_debug_log_says_why_a_candidate_was_given_up(caplog):
    with caplog.at_level(logging.DEBUG, "fx_fusion"):
        fx_fusion.explain(lambda x: x * x.abs().mean(-1, keepdim=True).rsqrt(), torch.ones(6, 32))
    assert "rsqrt is no statistic of a norm: what it sums are no squares" in caplog.messages
