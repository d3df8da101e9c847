"""Linear layers that take over a neighbouring op. cuBLAS does the work."""

import torch
from torch import Tensor

from fx_fusion._library.family import LIBRARY
from fx_fusion._torch import addmm_tanh_gelu

_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)

# `aten._addmm_activation` would not do: its GELU is the tanh one on CUDA only, and Inductor takes
# that op apart again.
LIBRARY.define("linear_gelu(Tensor bias, Tensor x, Tensor weight) -> Tensor", tags=_TAGS)

# `cat(parts, 1) @ weight + bias`, without the concatenation.
LIBRARY.define("linear_cat(Tensor? bias, Tensor[] parts, Tensor weight) -> Tensor", tags=_TAGS)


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
    first, *others = sorted(pairs, key=lambda pair: pair[0].shape[1])
    out = _cat_result(bias, parts, weight)  # autocast leaves a call with `out` alone
    if bias is None:
        torch.mm(*first, out=out)
    else:
        torch.addmm(bias, *first, out=out)
    for part, rows in others:
        out.addmm_(part, rows)
    return out


def _cat_result(bias: Tensor | None, parts: list[Tensor], weight: Tensor) -> Tensor:
    return weight.new_empty(parts[0].shape[0], weight.shape[1])


LIBRARY.impl("linear_gelu", _gelu_reference, "CPU")
LIBRARY.impl("linear_gelu", _gelu, "CUDA")
torch.library.register_fake("fx_fusion::linear_gelu", _gelu_fake, lib=LIBRARY)
LIBRARY.impl("linear_cat", _cat, "CPU")
LIBRARY.impl("linear_cat", _cat, "CUDA")
torch.library.register_fake("fx_fusion::linear_cat", _cat_result, lib=LIBRARY)

linear_gelu = torch.ops.fx_fusion.linear_gelu.default
linear_cat = torch.ops.fx_fusion.linear_cat.default
