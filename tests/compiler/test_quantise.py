"""Quantisers through real Inductor, where eager's arithmetic depends on the device."""

import pytest
import torch
from harness import DEVICES, run_compiled
from spelled_quantisers import QUANTISERS, with_a_stored_scale
from torch.utils._pytree import tree_leaves


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)]
)
def test_every_spelling_has_eagers_bits(device, dtype):
    spellings = list(QUANTISERS.values())

    def model(inputs, scale):
        found = [quantise(x) for quantise, x in zip(spellings, inputs, strict=False)]
        return found, with_a_stored_scale(inputs[-1], scale)

    sizes = 10.0 ** torch.linspace(-6, 4, 67, device=device)[:, None]
    inputs = [
        (torch.randn(3, 67, 256, device=device) * sizes).to(dtype)
        for _ in range(len(spellings) + 1)
    ]
    args = inputs, torch.tensor(0.0123, device=device)
    compiled = run_compiled(model, *args)
    assert compiled.ops == ["activation"] * (len(inputs) + 1 + 2)  # two take two passes
    for got, want in zip(tree_leaves(compiled.output), tree_leaves(model(*args)), strict=True):
        torch.testing.assert_close(got.float(), want.float(), rtol=0, atol=0, equal_nan=True)
