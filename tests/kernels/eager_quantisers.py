"""Quantisers as people write them in eager PyTorch, each beside the sink that should equal it.

A formula takes a tensor on the CPU, and returns the codes and then the scales.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import bfloat16, float32, int8
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

from fx_fusion._forms.sink import SATURATING_DTYPES, Codes, Operation, Scale, Sink


@dataclass
class Quantiser:
    sink: Sink
    formula: Callable


def _peaks(x, group):
    return x.unflatten(-1, (-1, group or x.shape[-1])).abs().amax(-1)


def _spread(scales, x):
    return scales.repeat_interleave(x.shape[-1] // scales.shape[-1], -1)


def fp8(dtype=bfloat16, codes=e4m3, group=None):
    """torchao's, which has no floor."""
    most = torch.finfo(codes).max

    def formula(x):
        scales = (_peaks(x, group) / most).float()
        return (x.float() / _spread(scales, x)).clamp(-most, most).to(codes), scales

    steps = Operation("over", most), Operation("round", dtype)
    sink = Sink(Codes(codes, steps, low=-most, high=most), (Scale(steps, float32),), group)
    return Quantiser(sink, formula)


def symmetric_int8(dtype=bfloat16):
    """torchao's."""

    def formula(x):
        peak = torch.max(-x.amin(-1, True).clamp(max=0), x.amax(-1, True).clamp(min=0))
        scales = (peak / 127.5).clamp(min=2.0**-23).float()
        return (torch.round(x * (1.0 / scales)) + 0).clamp(-128, 127).to(int8), scales

    steps = Operation("over", 127.5), Operation("round", dtype), Operation("at_least", 2.0**-23)
    inverse = (*steps, Operation("reciprocal"))
    codes = Codes(int8, inverse, multiply=True, to_integer=True, low=-128.0, high=127.0)
    return Quantiser(Sink(codes, (Scale(steps, float32),)), formula)


def bounded_inverse():
    """Bounds on the maximum, a product, no clamp, and both the scale and its inverse kept."""

    def formula(x):
        factor = torch.tensor(448.0) / _peaks(x, None).float().clamp(1e-4, 2.5)
        return (x * factor).to(e4m3), factor.reciprocal(), factor.half()

    steps = Operation("at_least", 1e-4), Operation("at_most", 2.5), Operation("under", 448.0)
    codes = Codes(e4m3, steps, multiply=True, saturate=e4m3 in SATURATING_DTYPES)
    scales = Scale((*steps, Operation("reciprocal")), float32), Scale(steps, torch.float16)
    return Quantiser(Sink(codes, scales), formula)


def all_in_bfloat16(group=None):
    """Each step rounds to 16 bits, the quotient too, and the range is not the dtype's."""

    def formula(x):
        scales = _peaks(x, group) * 0.0078125 + 0.0009765625
        return (x / _spread(scales, x)).round().clamp(-127, 100).to(int8), scales

    to_16 = Operation("round", bfloat16)
    steps = Operation("times", 0.0078125), to_16, Operation("plus", 0.0009765625), to_16
    codes = Codes(int8, steps, rounded_to=bfloat16, to_integer=True, low=-127.0, high=100.0)
    return Quantiser(Sink(codes, (Scale(steps, bfloat16),), group), formula)


def product_then_sum():
    """Two roundings, where a fused multiply-add would make one. The codes are whole e5m2s."""

    def formula(x):
        scales = _peaks(x, None).float() * 0.013 + 0.007
        return (x / scales).round().clamp(min=-20).to(e5m2), scales

    steps = Operation("times", 0.013), Operation("plus", 0.007)
    codes = Codes(e5m2, steps, to_integer=True, low=-20.0)
    return Quantiser(Sink(codes, (Scale(steps, float32),)), formula)


def static(scale, *, inverse=False):
    def formula(x):
        given = scale.cpu().float()
        scaled = x.float() * given.reciprocal() if inverse else x.float() / given
        return (scaled.clamp(-448, 448).to(e4m3),)

    steps = (Operation("reciprocal"),) * inverse
    return Quantiser(Sink(Codes(e4m3, steps, scale, inverse, low=-448.0, high=448.0)), formula)


def between_tensors(low, high):
    """Bounds that are tensors, of which one may lie beyond what the codes hold."""

    def formula(x):
        least, most = (each.cpu().float() for each in (low, high))
        return ((x.float() * 100).clamp(least, most).clamp(-448, 448).to(e4m3),)

    codes = Codes(e4m3, given=100.0, multiply=True, low=low, high=high, saturate=True)
    return Quantiser(Sink(codes), formula)


def maxima(dtype=bfloat16, group=None):
    return Quantiser(Sink(None, (Scale((), dtype),), group), lambda x: (_peaks(x, group),))


def of_ops(dtype, group=None):
    """What the docstring of `fx_fusion.ops.quantise` says."""

    def formula(x):
        info = torch.iinfo(dtype) if dtype == int8 else torch.finfo(dtype)
        scales = _peaks(x, group).float().clamp(min=1e-12) / info.max
        scaled = (x.float() / _spread(scales, x)).clamp(info.min, info.max)
        return (scaled.round() if dtype == int8 else scaled).to(dtype), scales

    return formula


def assert_same_bits(got, want):
    """The sign of a zero counts. All NaNs are alike, as devices differ in their sign."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.to(want.device).float(), want.float()
    wrong = (got.view(torch.int32) != want.view(torch.int32)) & ~(got.isnan() & want.isnan())
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} values differ, the first at {at}: "
            f"expected {want[at].item()}, got {got[at].item()}"
        )
