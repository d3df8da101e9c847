"""Sites of 8-bit models in plain PyTorch, with each quantiser as torchao spells it.

A quantiser lets float64 through, so that the reference is the value that the codes stand for.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from benchmarks import spellings as sp

FP8_MOST = 448.0


class Quantised(NamedTuple):
    codes: Tensor
    scales: Tensor


def dequantised(results: Any) -> Any:
    def one(result: Any) -> Any:
        if not isinstance(result, Quantised):
            return result
        codes, scales = result
        return codes.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]

    return tree_map(one, results, is_leaf=lambda each: isinstance(each, Quantised))


def fp8(x: Tensor, group: int | None = None) -> Any:
    if x.dtype == torch.float64:
        return x
    groups = x.view(*x.shape[:-1], -1, group) if group else x
    scales = groups.abs().amax(dim=-1, keepdim=True) / FP8_MOST
    scales = scales.reshape(*x.shape[:-1], -1).float()
    spread = scales.repeat_interleave(group, dim=-1) if group else scales
    codes = (x.float() / spread).clamp(min=-FP8_MOST, max=FP8_MOST)
    return Quantised(codes.to(torch.float8_e4m3fn), scales)


def int8(x: Tensor) -> Any:
    if x.dtype == torch.float64:
        return x
    least, most = x.amin(dim=-1, keepdim=True), x.amax(dim=-1, keepdim=True)
    zero = torch.zeros_like(least)
    peak = torch.max(-torch.min(least, zero), torch.max(most, zero))
    scales = torch.clamp(peak / 127.5, min=torch.finfo(torch.float32).eps).float()
    codes = torch.clamp(torch.round(x * (1.0 / scales)) + 0, -128, 127)
    return Quantised(codes.to(torch.int8), scales)


def plain(x: Tensor) -> Any:
    return fp8(x)


def groups(x: Tensor) -> Any:
    return fp8(x, group=128)


def adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Any:
    return fp8(sp.adaln(x, scale, shift))


def gated(*inputs: Tensor) -> Any:
    total, modulated = sp.gated(*inputs)
    return total, fp8(modulated)


def rms(x: Tensor, weight: Tensor) -> Any:
    return fp8(sp.rms(x, weight))


def gelu(hidden: Tensor) -> Any:
    return fp8(F.gelu(hidden, approximate="tanh"))


def exact_gelu(hidden: Tensor) -> Any:
    return fp8(F.gelu(hidden))


def swiglu(gate: Tensor, up: Tensor) -> Any:
    return fp8(F.silu(gate) * up)


def cat_gelu(attention: Tensor, hidden: Tensor) -> Any:
    return fp8(torch.cat([attention, F.gelu(hidden, approximate="tanh")], dim=-1))


def cat_swiglu(attention: Tensor, packed: Tensor) -> Any:
    gate, up = packed.chunk(2, dim=-1)
    return fp8(torch.cat([attention, F.silu(gate) * up], dim=-1))


def int32_gelu(product: Tensor, row_scale: Tensor, column_scale: Tensor, bias: Tensor) -> Any:
    hidden = (product * row_scale).to(bias.dtype) * column_scale + bias
    return int8(F.gelu(hidden, approximate="tanh"))
