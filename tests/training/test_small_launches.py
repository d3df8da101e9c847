"""The single rows around a backward op share their launches."""

import pytest
import torch
import torch.nn.functional as F
from blocks import TOKENS, WIDTH, assert_close
from harness import everywhere
from torch._inductor.utils import run_and_get_code
from trained import check, step


def sandwich(x, y, gate, scale, inner, outer):
    total = x + gate.tanh() * F.rms_norm(y, (WIDTH,), inner, 1e-6)
    return total, F.rms_norm(total, (WIDTH,), outer, 1e-6) * (1 + scale)


def arguments(batch=2, device="cpu"):
    shapes = [(batch, TOKENS, WIDTH)] * 2 + [(batch, 1, WIDTH)] * 2 + [(WIDTH,)] * 2
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def shared(graphs):
    """The number of rows in each shared launch."""
    graph, target = graphs.calls[-1].graph, torch.ops.aten._foreach_mul.Scalar
    return [len(node.args[0]) for node in graph.find_nodes(op="call_function", target=target)]


def test_a_sandwich_has_one_launch_in_front_and_one_behind():
    assert shared(check(sandwich, *arguments())) == [2, 4]


def test_a_sum_over_a_large_batch_stays_a_reduction():
    assert shared(check(sandwich, *arguments(batch=8))) == [2, 2]


def test_a_row_behind_a_reduction_is_left_to_fuse_with_that():
    def model(x, y, gate, *others):
        return sandwich(x, y, gate.softmax(-1), *others)

    assert shared(check(model, *arguments()))[-1] == 3


def test_a_gradient_that_comes_from_no_total_is_left():
    def model(first, second, *others):
        return first.sin(), second.cos(), sandwich(*others)

    apart = (torch.randn(WIDTH, requires_grad=True) for _ in range(2))
    assert shared(check(model, *apart, *arguments())) == [2, 4]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductor_compiles_them(device):
    args, compiled = arguments(device=device), torch.compile(sandwich, backend="fx_fusion")
    with everywhere():
        got, (_, backward) = run_and_get_code(step, compiled, args)
    assert_close(got, step(sandwich, args))
    assert backward.count(".run(") == (2 if device == "cuda" else 0)
