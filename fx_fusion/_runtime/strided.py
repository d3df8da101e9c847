"""The layout of an op's tensor, without its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

LOW_BITS = 15  # of an address, on which the choice of kernel depends


@dataclass(frozen=True)
class Strided:
    """A view into the launch's tensor number `slot`. Strides and the offset count elements."""

    slot: int
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = 16  # of the tensor's address, in bytes
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor, slot: int, name: str, pointer: int = 0) -> Strided:
        shape, strides = tuple(tensor.shape), tensor.stride()
        return Strided(slot, name, tensor.dtype, shape, strides, alignment_of([pointer]))

    @property
    def varies_by_column(self) -> bool:
        return self.broadcast_strides(1)[-1] != 0

    def narrow(self, dim: int, start: int, length: int) -> Strided:
        shape = list(self.shape)
        shape[dim] = length
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[dim])

    def select_last(self, index: int) -> Strided:
        offset = self.offset + index * self.strides[-1]
        return replace(self, shape=self.shape[:-1], strides=self.strides[:-1], offset=offset)

    def in_strips(self, width: int) -> Strided:
        """With the last dimension as two, of which the inner has `width` columns."""
        (*rows, columns), (*by_row, step) = self.shape, self.strides
        shape, strides = (*rows, columns // width, width), (*by_row, width * step, step)
        return replace(self, shape=shape, strides=strides)

    def permute(self, order: Sequence[int]) -> Strided:
        """Adds dimensions in front first, as broadcasting would."""
        added = len(order) - len(self.shape)
        shape, strides = (1,) * added + self.shape, (0,) * added + self.strides
        return replace(
            self, shape=tuple(shape[d] for d in order), strides=tuple(strides[d] for d in order)
        )

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        """Byte strides for `rank` dimensions, with 0 wherever the tensor does not vary."""
        own = zip(self.shape, self.strides, strict=True)
        strides = [stride * self.dtype.itemsize if size > 1 else 0 for size, stride in own]
        return (0,) * (rank - len(strides)) + tuple(strides)

    def byte_span(self) -> int:
        """From the first byte to just past the last."""
        if 0 in self.shape:
            return 0
        own = zip(self.shape, self.strides, strict=True)
        return (1 + sum((size - 1) * stride for size, stride in own)) * self.dtype.itemsize


def alignment_of(byte_counts: Sequence[int]) -> int:
    """The largest power of two, up to 16, that divides them all."""
    bits = LOW_BITS + 1
    for count in byte_counts:
        bits |= count
    return bits & -bits
