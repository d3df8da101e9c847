"""The backward of a block's last gated residual, which no norm follows."""

import pytest
import torch
import torch.nn.functional as F
from blocks import BATCH, TOKENS, WIDTH, modulate
from trained import check, check_token_counts


def block(x, scale, shift, gate, weight, bias, before=lambda y: y, after=lambda y: y):
    return after(x + gate * before(F.linear(modulate(x, scale, shift), weight, bias)))


def arguments(tokens=TOKENS, gate=(BATCH, 1, WIDTH)):
    row = (BATCH, 1, WIDTH)
    shapes = (BATCH, tokens, WIDTH), row, row, gate, (WIDTH, WIDTH), (WIDTH,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def lone_gates(graphs):
    pieces = (piece for form in graphs.forms("adaln_backward") for piece in form.pieces)
    return [piece.branch for piece in pieces if not piece.norm]


@pytest.mark.parametrize("tokens", [1, 2, TOKENS, WIDTH])
def test_one_kernel_gives_the_branch_the_gate_and_the_bias(tokens):
    found = lone_gates(check(block, *arguments(tokens)))
    # With one token, there is no sum to take.
    assert [each.x_gradient.sums is not None for each in found] == [True] * (tokens > 1)


def test_one_graph_serves_every_token_count():
    graphs = check_token_counts(block, arguments)
    assert (graphs.count, len(lone_gates(graphs))) == (1, 1)


@pytest.mark.parametrize("gate", [(WIDTH,), (BATCH, TOKENS, WIDTH), (BATCH, 1, 1), (TOKENS, 1)])
def test_any_other_gate_is_left(gate):
    graphs = check(block, *arguments(gate=gate))
    assert graphs.kernels == ["adaln_backward"]


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_gate_beside_arithmetic_is_left(where):
    graphs = check(lambda *args: block(*args, **{where: torch.sin}), *arguments())
    assert graphs.kernels == ["adaln_backward"]
