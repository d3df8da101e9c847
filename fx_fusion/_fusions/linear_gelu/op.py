"""`fx_fusion::linear_gelu`: a linear layer and its tanh GELU.

torch's own op for it has the tanh GELU on CUDA only, and Inductor takes that op apart again.
"""

import torch
from torch import Tensor

from fx_fusion._library.matmuls import Sum, Term, compute, define, result_for


def _as_sum(bias: Tensor, x: Tensor, weight: Tensor) -> Sum:
    return Sum(bias, [Term(x, weight)], gelu=True)


def _run(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    dtype = x.dtype if x.is_cuda else torch.float32  # so that the CPU rounds once too
    return compute(_as_sum(bias.to(dtype), x.to(dtype), weight.to(dtype))).to(x.dtype)


linear_gelu = define(
    "linear_gelu(Tensor bias, Tensor x, Tensor weight) -> Tensor",
    _run,
    lambda bias, x, weight: result_for(x, weight),
    _as_sum,
)
