"""Cuts a convolution into slabs of frames and lines, whose planes fit in the memory allowed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MOST_BYTES = 2**31  # half of it costs up to 1% of a decoder's time, and a quarter 4%


class Rule(NamedTuple):
    """How so many `taps` in time are treated. A patch gives `frames` through its `planes`."""

    in_cpp: str
    taps: int
    frames: int
    planes: int


class Part(NamedTuple):
    """Along one dimension. The zeros lie in front of what is read."""

    read: slice
    written: slice
    zeros: int


def rule_for(weight: Sequence[int], result: Sequence[int]) -> Rule:
    """Shapes have the channels second."""
    taps, frames = math.prod(weight[2:-2]), math.prod(result[2:-2])
    if taps == 3 and frames > 1:
        return Rule("Winograd", taps, frames=2, planes=4 * 16)
    return Rule(f"Direct<{taps}>", taps, frames=1, planes=taps * 16)


def lines_in(room: float, x: Sequence[int], weight: Sequence[int], result: Sequence[int]) -> int:
    """The lines of patches that a slab can have in all."""
    filters, channels = weight[:2]
    values = int(min(room * math.prod(x), _MOST_BYTES // 2)) // rule_for(weight, result).planes
    line = (channels + filters + 2) * math.ceil(result[-1] / 2)  # a scale is as large as 2 values
    return (values - filters * channels) // line


def cut(
    frames: int, height: int, zeros: Sequence[int], rule: Rule, lines: int
) -> Iterator[tuple[Part, Part]]:
    """A result's slabs. Time is cut only if one line of all frames is too much."""
    for time in _parts(frames, lines, zeros[0], rule.taps, rule.frames):
        patches = math.ceil((time.written.stop - time.written.start) / rule.frames)
        for down in _parts(height, lines // patches, zeros[1], taps=3, unit=2):
            yield time, down


def _parts(size: int, most: int, zeros: int, taps: int, unit: int) -> Iterator[Part]:
    """Like parts of at most `most` units."""
    units = math.ceil(size / unit)
    length = unit * math.ceil(units / math.ceil(units / most))
    for start in range(0, size, length):
        first, stop = start - zeros, min(start + length, size)
        read = slice(max(first, 0), max(stop - zeros + taps - 1, 0))
        yield Part(read, slice(start, stop), max(-first, 0))
