"""What Inductor lays out for our ops."""

import pytest
import torch
from blocks import BATCH, TOKENS, WIDTH, check, modulate, projection
from harness import DEVICES

from fx_fusion._library.family import Op


@pytest.mark.parametrize("device", DEVICES)
def test_a_transposed_residual_is_copied_into_rows(device, monkeypatch):
    def model(x, y, gate, weight):
        x = x + gate * y
        return x, modulate(x, gate, gate) @ weight

    steps, plan = [], Op.plan

    def spy(op, inputs, operands, form):
        steps.extend(each.stride(-1) for each in (*inputs, *operands))
        return plan(op, inputs, operands, form)

    monkeypatch.setattr(Op, "plan", spy)
    x, y = (torch.randn(BATCH, WIDTH, TOKENS, device=device).mT for _ in range(2))
    check(model, x, y.contiguous(), torch.randn(BATCH, 1, WIDTH, device=device), projection(device))
    assert set(steps) == {1}
