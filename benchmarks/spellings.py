"""Single sites in plain PyTorch, as real models write them.

Q and K are `[B, S, H, D]` where the norm is per head, and `[B, S, H·D]` where it is across heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[Tensor, Tensor]
EPS = 1e-6


def wide(x: Tensor) -> Tensor:
    """`x.float()`, except that the float64 reference stays in float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def rms_by_hand(x: Tensor, weight: Tensor) -> Tensor:
    variance = wide(x).pow(2).mean(-1, keepdim=True)
    return (x * torch.rsqrt(variance + EPS)).to(weight.dtype) * weight


def interleaved(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    turned = torch.stack([-b, a], dim=-1).flatten(3)
    return (wide(x) * cos + wide(turned) * sin).to(x.dtype)


def halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-b, a], dim=-1) * sin).to(x.dtype)


def flux(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    return interleaved(rms(q, wq), cos, sin), interleaved(rms(k, wk), cos, sin)


def qwen3(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    def one(x: Tensor, weight: Tensor) -> Tensor:
        up = wide(x)
        x = weight * (up * torch.rsqrt(up.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)
        return halves(x.transpose(1, 2), cos.unsqueeze(1), sin.unsqueeze(1))

    return one(q, wq), one(k, wk)


def qwen_image(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, table: Tensor) -> Pair:
    def one(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(wide(x).reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * table.unsqueeze(1)).flatten(3).type_as(x)

    return one(rms_by_hand(q, wq)), one(rms_by_hand(k, wk))


def wan(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    def one(x: Tensor) -> Tensor:
        x = x.unflatten(2, (-1, cos.shape[-1]))
        a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
        out = torch.empty_like(x)
        out[..., 0::2] = a * cos[..., 0::2] - b * sin[..., 1::2]
        out[..., 1::2] = a * sin[..., 1::2] + b * cos[..., 0::2]
        return out

    return one(rms(q, wq)), one(rms(k, wk))


def ltx2(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    def one(x: Tensor) -> Tensor:
        split = wide(x.unflatten(2, (cos.shape[1], -1)).swapaxes(1, 2).unflatten(3, (2, -1)))
        out = split * cos.unsqueeze(-2)
        out[..., :1, :].addcmul_(-sin.unsqueeze(-2), split[..., 1:, :])
        out[..., 1:, :].addcmul_(sin.unsqueeze(-2), split[..., :1, :])
        return out.flatten(3).swapaxes(1, 2).flatten(2).to(x.dtype)

    return one(rms(q, wq)), one(rms(k, wk))


def single_across(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return halves(rms(x, weight).unflatten(2, (-1, cos.shape[-1])), cos, sin)


def single_norm(x: Tensor, weight: Tensor) -> Tensor:
    return rms(x, weight).unflatten(2, (32, -1))  # the heads of every case that uses this


def packed_across(qkv: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    q, k, _ = qkv.chunk(3, dim=-1)
    return single_across(q, wq, cos, sin), single_across(k, wk, cos, sin)


def packed_head(qkv: Tensor, wq: Tensor, wk: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    q, k, _ = (x.unflatten(2, (-1, cos.shape[-1])) for x in qkv.chunk(3, dim=-1))
    return flux(q, k, wq, wk, cos, sin)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    return interleaved(q, cos, sin), interleaved(k, cos, sin)


def rope_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    return halves(q, cos, sin), halves(k, cos, sin)


def norm(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor) -> Pair:
    return rms(q, wq), rms(k, wk)


def adaln(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def gated(x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Pair:
    x = x + gate * y
    return x, adaln(x, scale, shift)


def per_token(x: Tensor, y: Tensor, table: Tensor, embedding: Tensor) -> Pair:
    _, _, gate, shift, scale, _ = (
        part.squeeze(2) for part in (table + wide(embedding)).chunk(6, 2)
    )
    x = (wide(x) + y * gate).type_as(x)
    return x, adaln(wide(x), scale, shift).type_as(x)


def sandwich(x: Tensor, y: Tensor, gate: Tensor, scale: Tensor, wy: Tensor, wx: Tensor) -> Pair:
    x = x + gate.tanh() * rms_by_hand(y, wy)
    return x, rms_by_hand(x, wx) * (1 + scale)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


# Beside a neighbour that Inductor would fuse with the site, and an opaque op cannot.


def rope_fed(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    return rope(F.silu(q), F.silu(k), cos, sin)


def norm_fed(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor) -> Pair:
    return norm(F.silu(q), F.silu(k), wq, wk)


def adaln_fed(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return adaln(F.silu(wide(x)), scale, shift).type_as(x)


def rope_then(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    q, k = rope(q, k, cos, sin)
    return F.relu(q), F.relu(k)


def rope_cat(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, tq: Tensor, tk: Tensor) -> Pair:
    q, k = rope(q, k, cos, sin)
    return torch.cat([q, tq], dim=1), torch.cat([k, tk], dim=1)


def norm_cat(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, tq: Tensor, tk: Tensor) -> Pair:
    q, k = norm(q, k, wq, wk)
    return torch.cat([q, tq], dim=1), torch.cat([k, tk], dim=1)
