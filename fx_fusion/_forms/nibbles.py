"""Codes of e2m1, two in a byte."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fx_fusion._forms.form import Form

NANS = 0x7FC, 0x7FE, 0xFFC, 0xFFE  # the leading 12 bits of each kind of quiet NaN
_SIGN = 8


@dataclass(frozen=True)
class Nibbles(Form):
    """Where encoders of e2m1 differ. All round to the nearest even code, and saturate.

    `nans` has a code for each of `NANS`. A GPU's arithmetic only makes the second.
    """

    nans: tuple[int, ...]
    first_is_high: bool = False
    has_negative_zero: bool = True  # if not, only −0 itself loses its sign


def packed(x: Tensor, nibbles: Nibbles) -> Tensor:
    """Of float32. The magnitudes are 0 to 2 in halves, and then 3, 4 and 6."""
    size, bits = x.abs(), (x if nibbles.has_negative_zero else x + 0).view(torch.int32)
    steps = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
    codes = steps.nan_to_num(0).clamp_max(7).int() + _SIGN * (bits < 0)
    for start, code in zip(NANS, nibbles.nans, strict=True):
        codes = codes.masked_fill(bits >> 20 & 0xFFE == start, code)
    first, second = codes.unflatten(-1, (-1, 2)).to(torch.uint8).unbind(-1)
    return first << 4 | second if nibbles.first_is_high else second << 4 | first
