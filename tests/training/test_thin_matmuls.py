"""The adapters of layers with one input share their passes over it, and over its gradient."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from direct_on_cpu import directly
from harness import DEVICES, everywhere, relative_error
from torch.utils.checkpoint import checkpoint
from trained import Graphs, step

import fx_fusion

WIDTH, TOKENS = 256, 8192


def layers(x, scale, *weights):
    x = F.layer_norm(x, (WIDTH,)) * (1 + scale)
    each_layer = zip(weights[::3], weights[1::3], weights[2::3], strict=True)
    return [F.linear(x, base) + F.linear(F.linear(x, a), b) * 0.5 for base, a, b in each_layer]


def arguments(ranks=(8, 16, 8), tokens=TOKENS, device="cpu"):
    def new(*shape, learned=True):
        return (torch.randn(shape, device=device) / shape[-1] ** 0.5).requires_grad_(learned)

    weights = [(new(WIDTH, WIDTH, learned=False), new(r, WIDTH), new(WIDTH, r)) for r in ranks]
    return [new(2, tokens // 2, WIDTH), new(2, 1, WIDTH, learned=False), *sum(weights, ())]


def merged(function, args):
    with everywhere():
        rows = fx_fusion.explain(function, *args).sites
    return [row.direction for row in rows if row.kind == "thin_matmuls" and row.fused]


def assert_like_eager(got, want):
    for ours, eagers in zip([*got[0], *got[1]], [*want[0], *want[1]], strict=True):
        assert ours.stride() == eagers.stride() and relative_error(ours, eagers) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_each_gradient_is_a_tensor_of_its_own(device):
    args = arguments(device=device)
    with everywhere(), directly(device):
        got = step(torch.compile(layers, backend="fx_fusion"), args)
    assert merged(layers, args) == ["forward", "backward"]
    assert_like_eager(got, step(layers, args))
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in got[1])


def test_the_inputs_gradient_has_one_thin_product():
    graphs = Graphs()
    step(torch.compile(layers, backend=graphs), arguments())
    sums = [node.args[1] for node in graphs.calls if "linear_sum" in str(node.target)]
    assert [x.meta["val"].shape[1] for x in max(sums, key=len)] == [32, WIDTH, WIDTH, WIDTH]


def chained(x, scale, base, a, b, *others):
    """The second adapter's weight is computed from the first one's result."""
    (first,) = layers(x, scale, base, a, b)
    return layers(x, scale, base, others[1] * first.mean(), others[2])


@pytest.mark.parametrize(
    "function", [layers, partial(checkpoint, layers, use_reentrant=False), chained]
)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_five_adapters(function, dynamic):
    args = arguments((8,) * 5)[: 8 if function is chained else None]
    compiled = torch.compile(function, backend=Graphs(), dynamic=dynamic)
    assert_like_eager(step(compiled, args), step(function, args))


@pytest.mark.parametrize("unlike", [{"tokens": 64}, {"ranks": (4, 4)}, {"ranks": (8,)}], ids=str)
def test_what_would_not_pay_is_left(unlike):
    assert merged(layers, arguments(**unlike)) == []


def test_inference_is_left():
    with torch.no_grad():
        assert merged(layers, arguments()) == []
