"""Quantisers as people write them in eager PyTorch, each beside the sink that should equal it.

A formula takes a tensor on the CPU, and returns the codes and then the scales.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import bfloat16, float32, int8
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

from fx_fusion._forms.nibbles import Nibbles
from fx_fusion._forms.sink import E2M1, SATURATING_DTYPES, Codes, Earlier, Operation, Scale, Sink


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


def swizzled(scales):
    """From the address of each scale, as cuBLAS documents it."""
    rows, columns = (flat := scales.flatten(0, -2)).shape
    row, column, across = torch.arange(rows)[:, None], torch.arange(columns), -(-columns // 4)
    tile = row // 128 * across + column // 4
    tiles = torch.zeros(-(-rows // 128) * across * 512, dtype=torch.uint8)
    tiles[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = flat.view(torch.uint8)
    return tiles.view(scales.dtype)


def powers_of_two():
    """MXFP8, with the exponent of the maximum, and a scale of 1 for a block of zeros."""

    def formula(x):
        peaks = _peaks(x, 32).float()
        exponents = ((peaks.view(torch.int32) >> 23) - 8).clamp_min(1).where(peaks != 0, 127)
        scaled = x.float() / _spread((exponents << 23).view(float32), x)
        return scaled.clamp(-448, 448).to(e4m3), swizzled(exponents.to(torch.uint8))

    steps = (
        Operation("equals", 0.0),
        Operation("take", Earlier(0)),
        *(Operation(*each, True) for each in (("shift_right", 23), ("plus", -8), ("at_least", 1))),
        Operation("take", 127, True, when=Earlier(1)),
    )
    codes = Codes(e4m3, (*steps, Operation("shift_left", 23, True)), low=-448.0, high=448.0)
    return Quantiser(Sink(codes, (Scale(steps, torch.uint8, swizzled=True),), 32), formula)


def four_bits(first_is_high=False):
    """NVFP4 without a scale for the tensor, by the nearest of its values. For finite ones."""

    def formula(x):
        scales = (_peaks(x, 16).float() / 6).clamp(2**-6, 448).to(e4m3)
        scaled = x.float() * _spread(1 / scales.float(), x)
        evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()[evens_first]
        nearest = (scaled.abs().clamp_max(6)[..., None] - sizes).abs().argmin(-1)
        pairs = (evens_first[nearest] + 8 * scaled.signbit()).unflatten(-1, (-1, 2))
        weights = torch.tensor([16, 1] if first_is_high else [1, 16])
        return (pairs * weights).sum(-1).to(torch.uint8), swizzled(scales)

    bounds = Operation("at_least", 2.0**-6), Operation("at_most", 448.0)
    steps = Operation("over", 6.0), *bounds, Operation("round", e4m3)
    nibbles = Nibbles((0,) * 4, first_is_high)
    codes = Codes(E2M1, (*steps, Operation("reciprocal")), multiply=True, nibbles=nibbles)
    return Quantiser(Sink(codes, (Scale(steps, e4m3, swizzled=True),), 16), formula)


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
