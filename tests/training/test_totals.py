"""The totals of a backward kernel's sums, and the length of its runs."""

import pytest
import torch
from blocks import BATCH, TOKENS, WIDTH, modulate
from trained import Graphs, step

from fx_fusion._ends.runs import LONGEST_RUN, length_for


@pytest.mark.parametrize(
    ("before", "dtype"), [(torch.clone, torch.bfloat16), (torch.sin, torch.float32)]
)
def test_a_total_is_rounded_at_once_unless_arithmetic_follows(before, dtype):
    def model(x, scale):
        return modulate(x, before(scale), 0)

    shapes = (BATCH, TOKENS, WIDTH), (BATCH, 1, WIDTH)
    args, graphs = [torch.randn(x).bfloat16().requires_grad_() for x in shapes], Graphs()
    step(torch.compile(model, backend=graphs), args)
    assert [piece.dtype for form in graphs.forms("sum_runs") for piece in form.pieces] == [dtype]


@pytest.mark.parametrize(("tokens", "length"), [(2, 4), (4096, 17), (2**20, LONGEST_RUN)])
def test_runs_are_as_short_as_one_wave_allows(tokens, length):
    assert length_for([torch.empty(1, tokens, 3072, device="meta")], -2) == length
