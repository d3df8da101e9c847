"""`fx_fusion::winograd`: a convolution of 3×3 in space, by F(2×2, 3×3).

    pixels ─▶ 16 planes ─▶ a product with each of the filters' 16 ─▶ pixels

Each frame has scales of its own, as a cached one may be of any size, and so also its own planes of
the filters. The pixels' planes are four times as large as the pixels, so it goes in slabs of lines.
All planes together take at most `room` times the bytes of `x`, if one line fits in that.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_fusion._fusions.winograd import steps
from fx_fusion._library import checks
from fx_fusion._library.checks import require
from fx_fusion._library.matmuls import define

_PLANES = 16
_RUN = 64  # the pixels that one thread takes the peaks of
_MOST_FRAMES = 8  # at a time
_MOST_BYTES = 2**30  # half of it costs 2% of a decoder's time


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], room: float) -> Tensor:
    result = _result(x, weight, padding, room)
    lines, (time, *area) = lines_in(room, x.shape, weight.shape, result.shape), (0, *padding)[-3:]
    x, weight, out = (each.movedim(1, -1) for each in (x, weight, result))
    if x.dim() == 4:
        x, weight, out = x[:, None], weight[:, None], out[:, None]
    for clip, frames in zip(x, out, strict=True):
        for read, written, zeros in _parts(len(frames), _MOST_FRAMES, time, weight.shape[1]):
            _convolve_frames(clip[read], weight, frames[written], (zeros, *area), max(1, lines))
    return result


def lines_in(room: float, x: Sequence[int], weight: Sequence[int], result: Sequence[int]) -> int:
    """The lines of patches that a slab can have, for tensors of these shapes."""
    (filters, channels), depth = weight[:2], math.prod(weight[2:-2])
    frames = min(math.prod(result[2:-2]), _MOST_FRAMES)
    values = int(min(room * math.prod(x), _MOST_BYTES // 2)) // _PLANES
    line = ((frames + depth - 1) * channels + frames * filters) * math.ceil(result[-1] / 2)
    return (values - frames * filters * depth * channels) // line


def _parts(
    size: int, most: int, zeros: int, taps: int, unit: int = 1
) -> Iterator[tuple[slice, slice, int]]:
    """Cuts a result into like parts of at most `most` units. It gives what each reads and writes,
    and the zeros in front of what it reads."""
    units = math.ceil(size / unit)
    length = unit * math.ceil(units / math.ceil(units / most))
    for start in range(0, size, length):
        first, stop = start - zeros, min(start + length, size)
        read = slice(max(first, 0), max(stop - zeros + taps - 1, 0))
        yield read, slice(start, stop), max(-first, 0)


def _convolve_frames(
    x: Tensor, weight: Tensor, out: Tensor, zeros: Sequence[int], lines: int
) -> None:
    """From here on, the channels are last."""
    (count, depth, *_, channels), frames = weight.shape, len(out)
    peaks = _peaks(x)
    if more := frames + depth - 1 - len(x):
        peaks = F.pad(peaks, (0, 0) * 3 + (zeros[0], more - zeros[0]))
    filters = x.new_empty(_PLANES, frames, count, depth, channels, dtype=torch.float16)
    exponents = x.new_empty(frames, 1, 1, count, dtype=torch.float32)
    steps.run(steps.filter_planes, [weight, peaks, filters, exponents])
    factors = filters.flatten(3).mT.unbind(1)

    def slab(x: Tensor, out: Tensor, above: int) -> None:
        patches = math.ceil(out.shape[1] / 2), math.ceil(out.shape[2] / 2)
        # A patch's frames lie side by side, so that the taps in time are one row of a matmul.
        planes = filters.new_empty(_PLANES, *patches, len(peaks), channels)
        products = filters.new_empty(frames, _PLANES, *patches, count)
        steps.run(steps.pixel_planes, [x, peaks, planes.movedim(3, 1)], zeros[0], above, zeros[2])
        rows = planes.view(_PLANES, math.prod(patches), -1).unfold(2, depth * channels, channels)
        for own, factor, to in zip(rows.unbind(2), factors, products.flatten(2, 3), strict=True):
            torch.bmm(own, factor, out=to)
        steps.run(steps.from_planes, [products.transpose(0, 1), exponents, out])

    for read, written, above in _parts(out.shape[1], lines, zeros[1], taps=3, unit=2):
        slab(x[:, read], out[:, written], above)


def _peaks(x: Tensor) -> Tensor:
    """The largest finite magnitude of each channel in each frame."""
    frames, lines, places, channels = x.shape
    runs = x.new_empty(frames, lines, math.ceil(places / _RUN), channels)
    steps.run(steps.peaks, [x, runs])
    return runs if runs.shape[1:3] == (1, 1) else _peaks(runs.view(frames, 1, -1, channels))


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
    checks.check_width("x", x.shape[1])
    checks.check_width("weight", weight.shape[0])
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
