"""The bound that all cases rely on is as tight as one rounding."""

import pytest
import torch
from float64_formulas import assert_rounds_to, normalised


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_second_rounding_is_caught(dtype):
    x, weight = torch.randn(4, 64).to(dtype), torch.randn(64).to(dtype)
    want = normalised(x, "rms", 1e-6) * weight
    normal = torch.nn.functional.rms_norm(x.float(), (64,), eps=1e-6)
    assert_rounds_to((normal * weight).to(dtype), want, dtype)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_rounds_to(normal.to(dtype) * weight, want, dtype)


def test_a_variance_that_cancels_is_caught():
    x = torch.randn(6, 1152) + 3000
    mean = x.mean(-1, keepdim=True)
    variance = x.square().mean(-1, keepdim=True) - mean.square()
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_rounds_to((x - mean) * variance.rsqrt(), normalised(x, "layer", 0), torch.float32)


@pytest.mark.parametrize(("given", "got"), [(1.0, torch.nan), (torch.nan, 1.0), (1.0, torch.inf)])
def test_a_misplaced_non_finite_value_is_caught(given, got):
    want = normalised(torch.tensor([given]), "rms", 0)
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_rounds_to(torch.tensor([got]), want, torch.float32)
