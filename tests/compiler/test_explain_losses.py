"""What `explain` and `compare` say when little is compiled, or little is fused."""

import json

import pytest
import torch
import torch.nn.functional as F
from blocks import rope, tables
from torch import nn

import fx_fusion


class PartlyEager(nn.Module):
    """Its layers have one and three parts of the multiply-adds."""

    def __init__(self, is_hidden=True):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Conv1d(8, 8, 3, padding=1)
        if is_hidden:
            self.second.forward = torch.compiler.disable(self.second.forward)

    def forward(self, x):
        return self.second(self.first(x).mT).sin()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_share_that_was_compiled(mode):
    with mode():
        part, whole = (
            fx_fusion.explain(PartlyEager(x), torch.ones(2, 5, 8)) for x in (True, False)
        )
    assert (part.compiled_share, whole.compiled_share) == (0.25, 1)
    assert str(part).startswith("25% of") and "compile the `forward`" in str(part)
    assert str(whole).startswith("100% of") and "The rest" not in str(whole)
    assert json.loads(part.to_json())["compiled_share"] == 0.25
    assert "Remove the `torch.compiler.disable` call" in part.breaks[0].hint
    assert part.breaks[0].hint.splitlines()[0] in str(part)


def test_a_backward_within_the_call_does_not_count():
    model = PartlyEager(is_hidden=False)
    report = fx_fusion.explain(lambda x: model(x).sum().backward(), torch.ones(2, 5, 8))
    assert report.compiled_share == 1


def test_more_compilations_than_dynamo_allows():
    def layer(x, name):
        return x * len(name)

    def model(x):
        for count in range(4):
            torch._dynamo.graph_break()
            x = layer(x, "a" * count)
        return x

    with torch._dynamo.config.patch(recompile_limit=3):
        *_, last = fx_fusion.explain(model, torch.ones(2)).breaks
    assert "compiled 4 times" in last.reason and "recompile_limit" in last.hint
    assert not any("times" in x.reason for x in fx_fusion.explain(model, torch.ones(2)).breaks)


def test_compare_says_so(without_codegen):
    part, whole = (fx_fusion.compare(PartlyEager(x), torch.ones(2, 5, 8)) for x in (True, False))
    assert json.loads(part.to_json())["compiled_share"] == 0.25
    assert "25% of" in str(part) and "% of" not in str(whole)
    assert "None of fx_fusion's own kernels ran" in str(whole)
    assert "None of" not in str(fx_fusion.compare(rope, torch.ones(2, 6, 2, 16), *tables()))


@torch.library.custom_op("kitchen::rope", mutates_args=())
def opaque_rope(q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return q.flip(-1), k.flip(-1)


opaque_rope.register_fake(lambda q, k: (torch.empty_like(q), torch.empty_like(k)))


@torch.library.custom_op("kitchen::rope_", mutates_args=("q", "k"))
def opaque_rope_in_place(q: torch.Tensor, k: torch.Tensor) -> None:
    q.neg_(), k.neg_()


@pytest.mark.parametrize("rotate", [opaque_rope, lambda *x: opaque_rope_in_place(*x) or x])
def test_a_qk_norm_before_an_opaque_rotation(rotate):
    def attend(qkv, weight):
        q, k, v = qkv.transpose(1, 2).chunk(3, 1)
        return F.scaled_dot_product_attention(
            *rotate(*(F.rms_norm(x, (16,), weight) for x in (q, k))), v
        )

    with torch.no_grad():
        report = fx_fusion.explain(attend, torch.ones(2, 5, 6, 16), torch.ones(16))
    assert [(row.kind, row.fused) for row in report.sites] == [("norm_only", False)] * 2
    assert report.sites[0].reason.startswith("kitchen.rope")


def test_every_norm_has_one_row():
    def model(x, y, gate, weight):
        x = x + gate * F.rms_norm(y, (32,), weight)
        modulated = F.layer_norm(x, (32,)) * (1 + gate) + gate
        return x, F.layer_norm(modulated @ weight.diag(), (32,), weight)

    with torch.no_grad():
        rows = fx_fusion.explain(
            model, *torch.ones(2, 2, 6, 32), torch.ones(2, 1, 32), torch.ones(32)
        ).sites
    assert [(row.kind, row.fused) for row in rows] == [("modulate", True), ("norm", False)]


@pytest.mark.slow
def test_checkpointed_layers_name_their_cure():
    import transformers
    from zoo import ZOO

    model, inputs = ZOO["qwen3"]("cpu", torch.float32)
    model = transformers.AutoModelForCausalLM.from_config(model.config).train()
    model.gradient_checkpointing_enable()
    ids, cure = inputs["input_ids"], "skip_fwd_side_effects_in_bwd_under_checkpoint"
    report = fx_fusion.explain(model, input_ids=ids, labels=ids)
    assert report.compiled_share < 0.1 and cure in str(report)
    with torch._dynamo.config.patch({cure: True}):
        report = fx_fusion.explain(model, input_ids=ids, labels=ids)
    assert (report.compiled_share, report.counts["norm_rope"], report.parted) == (1, 2, ())


@pytest.mark.slow
def test_a_step_cache_that_hides_the_blocks():
    import diffusers
    from zoo import ZOO

    model, inputs = ZOO["flux"]("cpu", torch.bfloat16)
    model.enable_cache(diffusers.MagCacheConfig(mag_ratios=torch.ones(4), num_inference_steps=4))
    with torch.no_grad(), model.cache_context("cond"):
        report = fx_fusion.explain(model, **inputs)
    assert report.compiled_share < 0.1 and "before any hook wraps it" in str(report)
