"""The parts of a form in plain PyTorch. This is what the kernels compute, in float32.

A backward traces them too, so none adds 0 to an operand or multiplies it by 1. torch 2.16 would
drop that step, and then take the operand for a tensor that it may overwrite.
"""

import functools

import torch
from torch import Tensor

from fx_fusion._forms.common import Blend, Choice, Coefficient, Norm, Source


def evaluate(coefficient: Coefficient[Tensor]) -> Tensor:
    first, *rest = (
        torch.where(term.mask, term.chosen.float(), term.otherwise.float())
        if isinstance(term, Choice)
        else term.float()
        for term in coefficient.terms
    )
    total = sum(rest, first)
    total = total + coefficient.constant if coefficient.constant else total
    return total.tanh() if coefficient.tanh else total


def affine(
    x: Tensor, scale: Coefficient[Tensor] | None, shift: Coefficient[Tensor] | None = None
) -> Tensor:
    if scale is not None:
        x = x * evaluate(scale)
    return x if shift is None else x + evaluate(shift)


def read(x: Tensor, source: Source[Tensor] | None) -> Tensor:
    if source is None:
        return x.float()
    x = blended(x.float(), source.blend) if source.blend else x.float()
    return affine(functools.reduce(affine, source.scales, x), None, source.bias)


def blended(x: Tensor, blend: Blend[Tensor]) -> Tensor:
    own, other = (
        log.repeat_interleave(x.shape[-1] // log.shape[-1], -1) if log.dim() else log
        for log in (blend.own_log, blend.other_log)
    )
    mean = x * (own - other).sigmoid() + blend.other.float() * (other - own).sigmoid()
    return mean.where(other != -torch.inf, x)


def normalise(x: Tensor, norm: Norm[Tensor] | None) -> Tensor:
    if norm is None:
        return x
    dims = (-2, -1) if norm.across_heads else (-1,)
    eps = norm.eps.float() if isinstance(norm.eps, Tensor) else norm.eps
    if norm.kind == "layer":
        x = x - x.mean(dims, keepdim=True)
    if norm.kind == "l2":
        floor = eps if isinstance(eps, Tensor) else x.new_full((), eps, dtype=torch.float64).float()
        x = x / x.square().sum(dims, keepdim=True).sqrt().clamp_min(floor)
    else:
        x = x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
    return affine(x if norm.gain == 1 else x * norm.gain, norm.weight, norm.bias)
