"""`fx_fusion::winograd`: a convolution of 3×3 in space, by F(2×2, 3×3).

    pixels ─▶ 16 planes ─▶ a product with each of the filters' 16 ─▶ pixels

The planes are four times as large as the pixels, so it goes in slabs of lines, which with the
filters' planes take at most `room` bytes. All tensors here have the channels last.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fx_fusion._fusions.winograd import steps
from fx_fusion._library import checks
from fx_fusion._library.checks import require
from fx_fusion._library.matmuls import define

_PLANES = 16
_BYTES = _PLANES * torch.float16.itemsize  # of one channel of a patch
_RUN = 64  # the pixels that one thread takes the peaks of
_MOST_MATMULS = 6  # for a slab. With more frames, each would be too small


@dataclass(frozen=True)
class Slabs:
    """The planes are `[16, patches, frames, channels]`, so the taps in time are a matmul's row.

    Rows cannot overlap, so one matmul gives every `period`th frame. The rows of a long clip run
    on from one patch into the next, which gives a few frames that nothing reads.
    """

    filters: int
    depth: int
    channels: int
    frames: int  # of the result

    @property
    def period(self) -> int:
        is_long = self.frames > _MOST_MATMULS or self.depth == 1
        return self.depth if is_long else self.frames + self.depth - 1

    @property
    def rows(self) -> int:
        """Of one patch, in each matmul."""
        return math.ceil((self.frames + self.depth - 1) / self.period)

    @property
    def matmuls(self) -> int:
        return min(self.period, self.frames)

    def lines_in(self, room: int, width: int) -> int:
        """How many lines of patches fit."""
        planes = self.filters * self.depth * self.channels
        patch = self.rows * (self.period * self.channels + self.matmuls * self.filters)
        return (room // _BYTES - planes) // (patch * math.ceil(width / 2))


def as_clips(shape: Sequence[int], taps: Sequence[int]) -> Slabs:
    """For a result and a weight of these shapes. The pictures of a batch are one clip."""
    filters, channels, *area = taps
    if len(area) == 2:
        return Slabs(filters, 1, channels, shape[0])
    return Slabs(filters, area[0], channels, shape[2])


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], room: int) -> Tensor:
    result = _result(x, weight, padding, room)
    slabs, zeros = as_clips(result.shape, weight.shape), (0, *padding)[-3:]
    x, weight, out = (each.movedim(1, -1) for each in (x, weight, result))
    if x.dim() == 4:
        x, weight, out = x[None], weight[:, None], out[None]
    for clip, frames in zip(x, out, strict=True):
        _convolve_clip(clip, weight, frames, zeros, slabs, room)
    return result


def _convolve_clip(
    x: Tensor, weight: Tensor, out: Tensor, zeros: Sequence[int], slabs: Slabs, room: int
) -> None:
    peaks = _peaks(x)
    filters = x.new_empty(_PLANES, slabs.filters, slabs.depth, slabs.channels, dtype=torch.float16)
    exponents = x.new_empty(slabs.filters, dtype=torch.float32)
    steps.run(steps.filter_planes, [weight, peaks, filters, exponents])
    filters = filters.flatten(2).mT

    def slab(x: Tensor, out: Tensor, above: int) -> None:
        patches = math.ceil(out.shape[1] / 2), math.ceil(out.shape[2] / 2)
        planes, factors = _planes(filters, patches, slabs.period, slabs.channels, slabs)
        products, results = _planes(filters, patches, slabs.matmuls, slabs.filters, slabs)
        frames = slabs.frames + slabs.depth - 1
        steps.run(steps.pixel_planes, [x, peaks, planes[:, :frames]], zeros[0], above, zeros[2])
        for at in range(slabs.matmuls):
            torch.bmm(_rows(factors, at, slabs.depth), filters, out=_rows(results, at, 1))
        steps.run(steps.from_planes, [products[:, : slabs.frames], exponents, out])

    lines, most = math.ceil(out.shape[1] / 2), max(1, slabs.lines_in(room, out.shape[2]))
    height = 2 * math.ceil(lines / math.ceil(lines / most))
    for start in range(0, out.shape[1], height):
        top = start - zeros[1]
        read = x[:, max(top, 0) : max(top + height + 2, 0)]
        slab(read, out[:, start : start + height], max(-top, 0))


def _peaks(x: Tensor) -> Tensor:
    """The largest finite magnitude of each channel."""
    *lines, places, channels = x.shape
    runs = x.new_empty(*lines, math.ceil(places / _RUN), channels)
    steps.run(steps.peaks, [x, runs])
    return runs.flatten() if runs.numel() == channels else _peaks(runs.view(1, 1, -1, channels))


def _planes(
    like: Tensor, patches: tuple[int, int], period: int, channels: int, slabs: Slabs
) -> tuple[Tensor, Tensor]:
    """New ones, as `[16, frames, lines, places, channels]` and `[16, rows, period, channels]`."""
    size = _PLANES * math.prod(patches) * slabs.rows * period * channels
    planes = like.new_empty(size + slabs.depth * channels)[:size]  # the last row runs on
    by_frame = planes.view(_PLANES, *patches, -1, channels).movedim(3, 1)
    return by_frame, planes.view(_PLANES, -1, period, channels)


def _rows(planes: Tensor, first: int, frames: int) -> Tensor:
    *rows, _, channels = planes.shape
    return planes.as_strided(
        (*rows, frames * channels), (*planes.stride()[:2], 1), first * channels
    )


def direct(x: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
    return torch.convolution(x, weight, None, [1], padding, [1], False, [0], 1)


def _result(x: Tensor, weight: Tensor, padding: Sequence[int], room: int) -> Tensor:
    checks.check_devices(("x", "weight"), (x, weight))
    checks.check_dtype("x", x.dtype, [torch.bfloat16])
    checks.check_dtype("weight", weight.dtype, [torch.bfloat16])
    require(x.dim() in (4, 5), "x", "4 or 5 dimensions", list(x.shape))
    fits = weight.dim() == x.dim() and (weight.shape[1], *weight.shape[-2:]) == (x.shape[1], 3, 3)
    require(fits, "weight", f"filters of 3×3 for {list(x.shape)}", list(weight.shape))
    is_padding = len(padding) == x.dim() - 2 and min(padding) >= 0
    require(is_padding, "padding", f"{x.dim() - 2} counts of pixels", padding)
    for name, channels in (("x", x.shape[1]), ("weight", weight.shape[0])):
        checks.check_width(name, channels)
    parts = zip(x.shape[2:], padding, weight.shape[2:], strict=True)
    area = [size + 2 * zeros - taps + 1 for size, zeros, taps in parts]
    has_pixels = all(size > 0 for size in (*area, *x.shape, *weight.shape))
    require(has_pixels, "x", "pixels that fill a filter", list(x.shape))
    return x.new_empty(x.shape[0], *area, weight.shape[0]).movedim(-1, 1)


def _run(x: Tensor, weight: Tensor, padding: Sequence[int], room: int) -> Tensor:
    # A matmul that accumulates in fp16 would lose far more than the direct convolution.
    if x.is_cuda and not torch.backends.cuda.matmul.allow_fp16_accumulation:
        with contextlib.suppress(steps.Refused):
            return convolve(x, weight, padding, room)
    return _result(x, weight, padding, room).copy_(direct(x, weight, padding))


winograd = define(
    "winograd(Tensor x, Tensor weight, int[] padding, int room) -> Tensor", _run, _result
)
