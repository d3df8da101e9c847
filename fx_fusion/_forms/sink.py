"""A quantiser as data: what becomes of a result on its way to memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal

import torch

from fx_fusion._forms.form import ACTIVATION_DTYPES, Form, T
from fx_fusion._forms.nibbles import Nibbles

CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8)
E2M1 = torch.float4_e2m1fn_x2  # as a result, its pairs are uint8
BYTE_SCALE_DTYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)
SCALE_DTYPES = (*ACTIVATION_DTYPES, *BYTE_SCALE_DTYPES)
TILE_ROWS, TILE_SCALES = 128, 4  # of swizzled scales
GROUPS = (8, 16, 32, 64, 128, 256)  # a thread holds up to 8 channels of one, and a warp all

OperationKind = Literal[
    "times", "over", "under", "plus", "at_least", "at_most", "reciprocal", "round",
    "take", "equals", "below", "convert", "log2", "exp2", "power_of", "ceil", "floor", "nearest",
    "bit_and", "bit_or", "bit_xor", "shift_left", "shift_right",
]  # fmt: skip


@dataclass(frozen=True)
class Earlier(Form):
    """What `s` was after so many operations."""

    count: int


@dataclass(frozen=True)
class Operation(Form, Generic[T]):
    """One operation on 32 bits `s`, as torch does it in float32. Arithmetic keeps a NaN.

    times:  s · value       plus:      s + value         reciprocal:  1 / s
    over:   s / value       at_least:  max(s, value)     round:       s in the dtype `value`
    under:  value / s       at_most:   min(s, value)     power_of:    value ** s
    take:   value           convert:   s as an int32     equals, below:  the int32 1 or 0

    `on_integers` reads both as int32, and `convert` then gives a float. With `when`, `s` stays as
    it is unless that has a bit set.
    """

    kind: OperationKind
    value: float | T | torch.dtype | Earlier | None = None
    on_integers: bool = False
    when: Earlier | None = None


@dataclass(frozen=True)
class Scale(Form, Generic[T]):
    """A result with one number for each group: `steps` applied to its absolute maximum.

    A uint8 is their lowest byte. Swizzled, the result is flat, and has the tiles of 128 rows by
    4 scales that Blackwell's matmuls read: `[32, 4 runs of 32 rows, 4]`, filled up with zeros.
    """

    steps: tuple[Operation[T], ...]
    dtype: torch.dtype
    swizzled: bool = False


@dataclass(frozen=True)
class Codes(Form, Generic[T]):
    """8 or 4 bits a value. Its factor is `steps` applied to `given`, or else to the group's peak.

    Each value is divided by the factor, and then meets the fields from `rounded_to` on, in order.
    The cast rounds to the nearest even float, or truncates to an integer. Unless it saturates, an
    overflow gives NaN in e4m3fn and infinity in e5m2, and wraps in int8.
    """

    dtype: torch.dtype
    steps: tuple[Operation[T], ...] = ()
    given: T | float | None = None  # broadcasts against the whole result
    multiply: bool = False  # by the factor, in place of the division
    rounded_to: torch.dtype | None = None
    to_integer: bool = False  # ties go to even
    low: float | T | None = None  # a tensor has one number, and suits float codes only
    high: float | T | None = None
    saturate: bool = False
    nibbles: Nibbles | None = None  # for e2m1, which always saturates, and has no integers

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.dtype == E2M1 else self.dtype

    @property
    def in_a_byte(self) -> int:
        return 2 if self.dtype == E2M1 else 1

    @property
    def bounds(self) -> tuple[float, float]:
        """The one clamp that `saturate`, and the numbers among `low` and `high`, come to."""
        low = self.low if isinstance(self.low, int | float) else -math.inf
        high = self.high if isinstance(self.high, int | float) else math.inf
        if not self.saturate:
            return low, high
        least, most = range_of(self.dtype)
        return min(max(low, least), most), min(max(high, least), most)


@dataclass(frozen=True)
class Sink(Form, Generic[T]):
    """Quantises a result after rounding it to its dtype, and stores it too only with `keep`.

    A group is that many neighbouring channels, or else the row. Scales are `[..., groups]`. This
    is `s = (amax(abs(x)) / 448).float()` with `(x.float() / s).clamp(-448, 448)` in e4m3fn:

        steps = Operation("over", 448.0), Operation("round", bfloat16)
        Sink(Codes(float8_e4m3fn, steps, low=-448.0, high=448.0), (Scale(steps, float32),))
    """

    codes: Codes[T] | None
    scales: tuple[Scale[T], ...] = ()
    group: int | None = None
    keep: bool = False


@dataclass(frozen=True)
class Stored:
    """What one of an op's results holds."""

    kind: Literal["sum", "value", "codes", "scale"]
    dtype: torch.dtype
    value: int = 0  # the position of the value that it is, or that it quantises
    scale: int = 0  # its position in `Sink.scales`


def outputs_of(values: Sequence[tuple[torch.dtype, Sink[Any] | None]]) -> list[Stored]:
    """Each value that is stored, and then for each sink its codes and its scales."""
    stored, quantised = [], []
    for index, (dtype, sink) in enumerate(values):
        if sink is None or sink.keep:
            stored.append(Stored("value", dtype, index))
        if sink is not None:
            quantised += [Stored("codes", sink.codes.stored_dtype, index)] if sink.codes else []
            quantised += [Stored("scale", s.dtype, index, at) for at, s in enumerate(sink.scales)]
    return stored + quantised


def range_of(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return float(info.min), float(info.max)


def _cast_saturates(dtype: torch.dtype) -> bool:
    most = range_of(dtype)[1]
    return torch.tensor(2 * most, dtype=torch.float32, device="cpu").to(dtype).item() == most


# The dtypes to which this torch's own cast saturates: e4m3fn in 2.14, and none in 2.11.
SATURATING_DTYPES = tuple(filter(_cast_saturates, CODE_DTYPES))
