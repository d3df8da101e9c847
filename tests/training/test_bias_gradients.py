"""A backward kernel that sums over tokens anyway also sums the gradient of a bias before it."""

import pytest
import torch
import torch.nn.functional as F
from blocks import BATCH, HEAD, TOKENS, WIDTH, heads, modulate, norm_rope, tables
from harness import relative_error
from trained import Graphs, check, check_token_counts, step

from fx_fusion import ops
from fx_fusion._forms.gradient import gradients_of


def gated(x, weight, bias, gate, scale, shift):
    total = x + gate * F.linear(x.sin(), weight, bias)
    return total, modulate(total, scale, shift)


def gated_arguments(tokens=TOKENS, bias=(WIDTH,), learns_modulation=True):
    layer = torch.randn(BATCH, tokens, WIDTH), torch.randn(WIDTH, WIDTH), torch.randn(bias)
    modulation = (torch.randn(BATCH, 1, WIDTH, requires_grad=learns_modulation) for _ in range(3))
    return [*(each.requires_grad_() for each in layer), *modulation]


def absorbed(graphs):
    """The gradients that a kernel both stores and sums."""
    forms = (*graphs.forms("adaln_backward"), *graphs.forms("norm_rope_backward"))
    return sum(None not in (each.result, each.sums) for each in gradients_of(forms))


def test_the_bias_of_a_gated_branch():
    graphs = check(gated, *gated_arguments())
    assert absorbed(graphs) == 1
    assert [len(form.pieces) for form in graphs.forms("sum_runs")] == [4]


def test_the_biases_of_queries_and_keys():
    def model(x, weight, q_bias, k_bias, norm, cos, sin):
        q, k = F.linear(x, weight, q_bias), F.linear(x, weight.T, k_bias)
        return norm_rope(heads(q), cos, sin, norm), norm_rope(heads(k), cos, sin, norm)

    learned = (torch.randn(size, requires_grad=True) for size in (WIDTH, HEAD))
    assert absorbed(check(model, *gated_arguments()[:3], *learned, *tables())) == 2


def test_a_kernel_without_sums_gets_none():
    graphs = check(gated, *gated_arguments(learns_modulation=False))
    assert graphs.kernels == ["adaln_backward"]
    assert not absorbed(graphs)


@pytest.mark.parametrize("shape", [(BATCH, 1, WIDTH), (TOKENS, WIDTH), (TOKENS, 1), ()])
def test_any_other_sum_is_left(shape):
    def model(x, weight, bias, gate, scale, shift):
        total = x + gate * (x.sin() @ weight + bias)
        return total, modulate(total, scale, shift)

    graphs = check(model, *gated_arguments(bias=shape))
    assert graphs.kernels == ["adaln_backward"]
    assert not absorbed(graphs)


def test_no_tokens():
    def model(x, weight, bias, gate, scale, shift):
        return ops.adaln(F.linear(x, weight, bias), scale, shift, residual=x, gate=gate)

    assert not absorbed(check(model, *gated_arguments(tokens=0)))


def test_one_graph_serves_every_token_count():
    graphs = check_token_counts(gated, gated_arguments)
    assert (graphs.count, absorbed(graphs)) == (1, 1)


def test_a_float32_bias_under_autocast():
    args, graphs = gated_arguments(), Graphs()
    with torch.autocast("cpu", torch.bfloat16):
        got, eager = (
            step(each, args)[1][2] for each in (torch.compile(gated, backend=graphs), gated)
        )
    exact = step(gated, args)[1][2]
    assert (absorbed(graphs), got.dtype) == (1, torch.float32)
    assert relative_error(got, exact) <= 1.1 * relative_error(eager, exact)
