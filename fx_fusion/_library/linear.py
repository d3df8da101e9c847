"""Linear layers that take over a neighbouring op. cuBLAS does the work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fx_fusion._library.family import LIBRARY
from fx_fusion._torch import addmm_tanh_gelu

_Tensors = Sequence[Tensor]
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)

# `aten._addmm_activation` would not do: its GELU is the tanh one on CUDA only, and Inductor takes
# that op apart again.
LIBRARY.define("linear_gelu(Tensor bias, Tensor x, Tensor weight) -> Tensor", tags=_TAGS)

# `cat(parts, 1) @ weight + bias`, without the concatenation.
LIBRARY.define("linear_cat(Tensor? bias, Tensor[] parts, Tensor weight) -> Tensor", tags=_TAGS)

# `addend + Σ alpha · x @ weight`, added in this order, and then the tanh GELU if it is asked for.
_SUM = "Tensor[] xs, Tensor[] weights, float[] alphas, bool gelu"
LIBRARY.define(f"linear_sum(Tensor? addend, {_SUM}) -> Tensor", tags=_TAGS)
LIBRARY.define(f"linear_sum_(Tensor(a!) addend, {_SUM}) -> ()", tags=_TAGS)

# `cat(matmuls)`, for which Inductor has each matmul write its own rows.
LIBRARY.define("joined_rows(Tensor[] matmuls) -> Tensor", tags=_TAGS)


def beta_for(dtype: torch.dtype) -> float:
    """What a sum is multiplied by as a further product is added to it.

    With exactly 1, cuBLAS rounds a 16-bit product before it adds it. The next float32 prevents
    that, and is too near to change a 16-bit number.
    """
    return 1 + 2**-23 if dtype.itemsize == 2 else 1


def _gelu_reference(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    product = torch.addmm(bias.float(), x.float(), weight.float())
    return torch.nn.functional.gelu(product, approximate="tanh").to(x.dtype)


def _gelu(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    # With no input channels, torch returns the bias without its GELU.
    return (addmm_tanh_gelu if x.shape[1] else _gelu_reference)(bias, x, weight)


def _gelu_fake(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def _cat(bias: Tensor | None, parts: list[Tensor], weight: Tensor) -> Tensor:
    if weight.dtype == torch.float16:  # where a partial sum could overflow
        parts = [torch.cat(parts, 1)]
    # Each partial sum is rounded, so the narrowest part, whose sum is the smallest, goes first.
    pairs = zip(parts, weight.split([part.shape[1] for part in parts]), strict=True)
    xs, weights = zip(*sorted(pairs, key=lambda pair: pair[0].shape[1]), strict=True)
    return _sum(bias, xs, weights, [1] * len(xs), False)


def _cat_fake(bias: Tensor | None, parts: list[Tensor], weight: Tensor) -> Tensor:
    return weight.new_empty(parts[0].shape[0], weight.shape[1])


def _sum(addend: Tensor | None, xs: _Tensors, weights: _Tensors, *how: Any) -> Tensor:
    out = _sum_fake(addend, xs, weights)
    _accumulate(out, addend, xs, weights, *how)
    return out


def _sum_in_place(addend: Tensor, *terms: Any) -> None:
    _accumulate(addend, addend, *terms)


def _accumulate(
    out: Tensor,
    addend: Tensor | None,
    xs: _Tensors,
    weights: _Tensors,
    alphas: Sequence[float],
    gelu: bool,
) -> None:
    """Autocast leaves a call with `out` alone."""
    has_epilogue = gelu and out.is_cuda and xs[-1].shape[1] > 0
    start, beta = (out, 0.0) if addend is None else (addend, 1.0)
    for left, (x, weight, alpha) in enumerate(zip(xs, weights, alphas, strict=True), 1 - len(xs)):
        if has_epilogue and left == 0:  # which needs a beta of 1, and rounds once anyway
            addmm_tanh_gelu(start, x, weight, beta=int(beta), alpha=alpha, out=out)
        else:
            torch.addmm(start, x, weight, beta=beta, alpha=alpha, out=out)
        start, beta = out, beta_for(out.dtype)
    if gelu and not has_epilogue:
        torch.ops.aten.gelu_(out, approximate="tanh")


def _sum_fake(addend: Tensor | None, xs: _Tensors, weights: _Tensors, *_: Any) -> Tensor:
    return xs[0].new_empty(xs[0].shape[0], weights[0].shape[1])


LIBRARY.impl("linear_gelu", _gelu_reference, "CPU")
LIBRARY.impl("linear_gelu", _gelu, "CUDA")
torch.library.register_fake("fx_fusion::linear_gelu", _gelu_fake, lib=LIBRARY)
for _name, _function, _fake in (
    ("linear_cat", _cat, _cat_fake),
    ("linear_sum", _sum, _sum_fake),
    ("linear_sum_", _sum_in_place, lambda *_: None),
    ("joined_rows", torch.cat, torch.cat),
):
    LIBRARY.impl(_name, _function, "CPU")
    LIBRARY.impl(_name, _function, "CUDA")
    torch.library.register_fake(f"fx_fusion::{_name}", _fake, lib=LIBRARY)

linear_gelu = torch.ops.fx_fusion.linear_gelu.default
linear_cat = torch.ops.fx_fusion.linear_cat.default
linear_sum = torch.ops.fx_fusion.linear_sum.default
linear_sum_ = torch.ops.fx_fusion.linear_sum_.default
joined_rows = torch.ops.fx_fusion.joined_rows.default
