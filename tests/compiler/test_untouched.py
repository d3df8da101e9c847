"""What is not fused stays as it was: the same nodes, the same guards, and so the same code."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from blocks import BATCH, TOKENS, WIDTH, check, heads, modulate, rope, tables
from harness import DEVICES, everywhere
from torch._dynamo.utils import counters
from torch._inductor.graph import GraphLowering
from unrelated_models import UNRELATED
from zoo import EXPECTED, ZOO

import fx_fusion
from fx_fusion._fusions.fusion import FUSIONS

ALL_OFF = dict.fromkeys((*(each.flag for each in FUSIONS), "inplace"), False)


def assert_same_code(monkeypatch, model, inputs, dynamic=False):
    """And the same guards, for each graph. No code is built, and the model runs in eager."""
    stock, ours = [], []

    class Generated(BaseException):
        pass

    def generate(graph):
        # These comments hold a counter, and the address of a constant.
        code = re.sub(r"# AOT ID: .*|(?m: [0-9a-f]{8,}$)", "", graph.codegen()[0].value)
        raise Generated(code, [str(guard.expr) for guard in graph.sizevars.shape_env.guards])

    def only_generate(module, example_inputs):
        # Stock goes first, so that a guard of ours is one more.
        for backend, found in (("inductor", stock), ("fx_fusion", ours)):
            with pytest.raises(Generated) as generated:
                torch._dynamo.lookup_backend(backend)(copy.deepcopy(module), example_inputs)
            found.append(generated.value.args)
        return module

    monkeypatch.setattr(GraphLowering, "compile_to_module", generate)
    torch._dynamo.reset()
    with torch.no_grad():
        torch.compile(model, backend=only_generate, dynamic=dynamic)(**inputs)
    assert stock and ours == stock


def all_but(quick, names):
    return [pytest.param(name, marks=() if name == quick else pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", all_but("t5", UNRELATED))
def test_an_unrelated_model_gets_inductors_own_code(name, monkeypatch):
    with everywhere():
        assert_same_code(monkeypatch, *UNRELATED[name]())


@pytest.mark.parametrize("name", all_but("qwen3", ZOO))
def test_with_every_flag_off_a_model_gets_inductors_own_code(name, monkeypatch):
    model, inputs = ZOO[name]("cpu", torch.bfloat16)
    if EXPECTED[name].needs_warmup:
        model(**inputs)
    with everywhere(**ALL_OFF):
        assert_same_code(monkeypatch, model, inputs)


def test_the_comparison_sees_a_fused_site(monkeypatch):
    inputs = dict(zip(("x", "scale", "shift"), torch.randn(3, BATCH, 1, WIDTH), strict=True))
    with everywhere(), pytest.raises(AssertionError):
        assert_same_code(monkeypatch, modulate, inputs)


def test_a_site_that_is_declined_leaves_no_trace(monkeypatch):
    def model(x, scale):
        x = x.sin()
        x = torch.cat(x.split([2, TOKENS - 2], 1), 1)[None][0]
        normed = F.layer_norm(x, x.shape[-1:])
        modulated = normed * (1 + scale)
        return normed, modulated.bfloat16() * 2, modulated.bfloat16() * 3

    inputs = {"x": torch.randn(BATCH, TOKENS, WIDTH), "scale": torch.randn(BATCH, 1, WIDTH)}
    with everywhere(), torch._inductor.config.patch(emulate_precision_casts=True):
        assert [row.fused for row in fx_fusion.explain(model, **inputs).sites] != []
        assert_same_code(monkeypatch, model, inputs, dynamic=True)


def test_only_the_width_of_a_fused_site_is_pinned():
    def model(x, scale, q, cos, sin):
        return modulate(x, scale, scale), rope(q, cos, sin)

    counters.clear()
    compiled, rotated = torch.compile(model, backend="fx_fusion", dynamic=True), []
    with everywhere(adaln=False), torch.no_grad():
        for width in (24, 40, 56):
            x, q = torch.randn(3, 5, width), heads(torch.randn(BATCH, TOKENS, 2 * WIDTH))
            args = x, x[:, :1].clone(), q.clone(), *tables()
            with torch.profiler.profile() as trace:
                torch.testing.assert_close(compiled(*args), model(*args))
            rotated.append(any(event.name == "fx_fusion::norm_rope" for event in trace.events()))
    assert (counters["stats"]["unique_graphs"], rotated) == (1, [True] * 3)


def two_casts(x, order):
    y = x.bfloat16()
    y[order] = x.bfloat16()
    return y


def a_copy_and_its_source(x, order):
    whole = x @ x.T
    copy = torch.cat([whole[:3], whole[3:]])
    copy[order] = whole
    return copy


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("beside_a_site", [False, True])
def test_tensors_that_eager_keeps_apart_stay_apart(device, beside_a_site):
    def model(x, order):
        x = modulate(x, x[:1], x[1:2]) if beside_a_site else x
        return two_casts(x, order).float(), a_copy_and_its_source(x, order)

    x, order = torch.randn(8, 16, device=device), torch.arange(8, device=device).flip(0)
    with torch._inductor.config.patch(pattern_matcher=False):  # which would drop a rounding
        assert check(model, x, order).ops == ["adaln"] * beside_a_site


@pytest.mark.parametrize("device", DEVICES)
def test_a_copy_does_not_see_a_later_write(device):
    def model(cache, new, weight):
        old = torch.cat([cache[:3], cache[3:]])
        cache[0] = new
        return old @ weight

    args = [torch.randn(shape, device=device) for shape in ((8, 16), (16,), (16, 16))]
    assert check(model, *args).ops == []
