"""`fx_fusion::winograd`: a convolution by F(2×2, 3×3) in space, and by F(2, 3) in time.

    pixels ─▶ planes ─▶ one matmul for each, with the filters' own ─▶ pixels

The planes are several times as large as the pixels, so it goes in slabs of frames and lines. All
planes together take at most `room` times the bytes of `x`. If no line fits, it convolves directly.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fx_fusion._fusions.winograd import slabs, steps
from fx_fusion._library import checks
from fx_fusion._library.checks import require
from fx_fusion._library.matmuls import define


class _Filters(NamedTuple):
    """See `csrc/bodies/winograd_planes.cuh`. The planes are `[planes, channels, filters]`."""

    rule: slabs.Rule
    weight: Tensor
    peaks: Tensor
    planes: Tensor
    exponents: Tensor
    floors: Tensor


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], room: float) -> Tensor:
    result = _result(x, weight, padding, room)
    if (lines := slabs.lines_in(room, x.shape, weight.shape, result.shape)) < 1:
        return result.copy_(direct(x, weight, padding))
    rule = slabs.rule_for(weight.shape, result.shape)
    x, weight, out = (each.movedim(1, -1) for each in (x, weight, result))
    if x.dim() == 4:  # pictures go as the frames of one clip
        x, weight, out, padding = x[None], weight[:, None], out[None], (0, *padding)
    filters = _transformed(weight, rule)
    for clip, to in zip(x.contiguous(), out, strict=True):
        for time, down in slabs.cut(to.shape[0], to.shape[1], padding, rule, lines):
            slab, zeros = clip[time.read, down.read], (time.zeros, down.zeros, padding[2])
            _convolve_slab(slab, filters, to[time.written, down.written], zeros)
    return result


def _transformed(weight: Tensor, rule: slabs.Rule) -> _Filters:
    """From here on, the channels are last."""
    count, *_, channels = weight.shape
    peaks = weight.new_zeros(channels, dtype=torch.float32)
    steps.run(steps.find_peaks, [weight, peaks], rule.in_cpp)
    planes = weight.new_empty(rule.planes, 1, 1, count, channels, dtype=torch.float16)
    exponents, floors = peaks.new_empty(count), peaks.new_empty(count)
    steps.run(steps.filter_planes, [weight, peaks, planes, exponents, floors], rule.in_cpp)
    return _Filters(rule, weight, peaks, planes.flatten(0, 2).mT, exponents, floors)


def _convolve_slab(x: Tensor, filters: _Filters, out: Tensor, zeros: Sequence[int]) -> None:
    rule, (frames, lines, places, count) = filters.rule, out.shape
    patches = math.ceil(frames / rule.frames), math.ceil(lines / 2), math.ceil(places / 2)
    planes = filters.planes.new_empty(rule.planes, *patches, x.shape[-1])
    products = planes.new_empty(rule.planes, *patches, count)
    scales = filters.peaks.new_empty(*patches, rule.planes)
    steps.run(steps.pixel_planes, [x, filters.peaks, planes, scales], rule.in_cpp, *zeros)
    torch.bmm(planes.flatten(1, 3), filters.planes, out=products.flatten(1, 3))
    tensors = [x, filters.weight, filters.floors, products, scales, filters.exponents, out]
    steps.run(steps.from_planes, tensors, rule.in_cpp, *zeros)


def direct(x: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
    return torch.convolution(x, weight, None, [1], padding, [1], False, [0], 1)


def is_accurate() -> bool:
    """A matmul that accumulates in fp16 would lose far more than the direct convolution."""
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def _result(x: Tensor, weight: Tensor, padding: Sequence[int], room: float) -> Tensor:
    checks.check_devices(("x", "weight"), (x, weight))
    checks.check_dtype("x", x.dtype, [torch.bfloat16])
    checks.check_dtype("weight", weight.dtype, [torch.bfloat16])
    require(x.dim() in (4, 5), "x", "4 or 5 dimensions", list(x.shape))
    fits = weight.dim() == x.dim() and (weight.shape[1], *weight.shape[-2:]) == (x.shape[1], 3, 3)
    require(fits, "weight", f"filters of 3×3 for {list(x.shape)}", list(weight.shape))
    taps = weight.shape[2:]
    fits = len(padding) == len(taps) and all(0 <= n < taps[at] for at, n in enumerate(padding))
    require(fits, "padding", f"fewer pixels than the filter's {list(taps)}", padding)
    counts, most = list(weight.shape[:2]), steps.MOST_CHANNELS
    fits = all(count > 0 and count % steps.VECTOR == 0 for count in counts)
    require(fits, "weight", f"filters and channels in multiples of {steps.VECTOR}", counts)
    require(counts[1] <= most, "x", f"at most {most} channels", counts[1])
    area = [
        size + 2 * zeros - n + 1 for size, zeros, n in zip(x.shape[2:], padding, taps, strict=True)
    ]
    has_pixels = all(size > 0 for size in (*area, *x.shape[2:]))
    require(has_pixels, "x", "pixels that fill a filter", list(x.shape))
    return x.new_empty(x.shape[0], *area, weight.shape[0]).movedim(-1, 1)


def _run(x: Tensor, weight: Tensor, padding: Sequence[int], room: float) -> Tensor:
    if x.is_cuda and is_accurate():
        with contextlib.suppress(steps.Refused):
            return convolve(x, weight, padding, room)
    return _result(x, weight, padding, room).copy_(direct(x, weight, padding))


winograd = define(
    "winograd(Tensor x, Tensor weight, int[] padding, float room) -> Tensor", _run, _result
)
