"""Quantisers through real Inductor, where eager's arithmetic depends on the device."""

import pytest
import torch
from harness import DEVICES, everywhere, first_call, run_compiled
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


CLAMPS = {
    "symmetric": lambda x, limit: x.clamp(-limit, limit),
    "a number first": lambda x, limit: x.clamp(min=2).clamp(max=limit),
    "from above first": lambda x, limit: x.clamp(max=16).clamp(min=limit),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CLAMPS)
def test_a_limit_that_changes_and_may_cross_the_other(name, device):
    def model(x, limit):
        scale = x.abs().amax(-1, keepdim=True).float() / 256
        return CLAMPS[name](x.float() / scale, limit).to(torch.float8_e4m3fn)

    x = torch.randn(3, 67, 256, device=device, dtype=torch.bfloat16)
    with everywhere():
        compiled, first = first_call(model, x, 8.0, dynamic=True)
        for limit in (8.0, 1.0, 32.0):
            assert compiled(x, limit).float().equal(model(x, limit).float())
    assert first.ops == ["activation"] or name == "from above first"
