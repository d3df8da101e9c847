"""`fx_fusion::linear_gelu`: a linear layer with tanh GELU as the epilogue of its matmul.

The op exists because `aten._addmm_activation` applies the tanh GELU on CUDA only, and the exact
one on the CPU, and because Inductor would take that op apart again.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fx_fusion._library.family import LIBRARY
from fx_fusion._torch import addmm_tanh_gelu

LIBRARY.define(
    "linear_gelu(Tensor bias, Tensor x, Tensor weight) -> Tensor",
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)


def _reference(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    product = torch.addmm(bias.float(), x.float(), weight.float())
    return torch.nn.functional.gelu(product, approximate="tanh").to(x.dtype)


def _fake(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


LIBRARY.impl("linear_gelu", _reference, "CPU")
LIBRARY.impl("linear_gelu", addmm_tanh_gelu, "CUDA")
torch.library.register_fake("fx_fusion::linear_gelu", _fake, lib=LIBRARY)

functional = torch.ops.fx_fusion.linear_gelu.default
