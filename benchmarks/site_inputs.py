"""Random inputs for each function in `spellings`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import quantised
from benchmarks import spellings as sp

VIDEO_GRIDS = {32760: (21, 30, 52), 27280: (31, 22, 40)}  # frames, height, width


class Site(NamedTuple):
    fn: Callable[..., Any]
    batch: int
    tokens: int
    heads: int
    head_size: int = 128

    def shrunk(self) -> "Site":
        return self._replace(tokens=min(self.tokens, 8), heads=4)

    def inputs(self, device: str) -> list[Tensor]:
        torch.manual_seed(0)
        with torch.device(device):
            return _inputs(*self)

    def bytes_read(self, inputs: list[Tensor]) -> int:
        total = sum(tensor.nbytes for tensor in inputs)
        if self.fn in (sp.packed_across, sp.packed_head):
            return total - inputs[0].nbytes // 3  # not V
        if self.fn is sp.per_token:
            return total - (inputs[2].nbytes + inputs[3].nbytes) // 2  # three rows of the six
        return total

    def bytes_written(self) -> int:
        return sum(result.nbytes for result in tree_leaves(self.fn(*self.inputs("meta"))))


def axes(tokens: int, head_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions and channels of each rotary axis. Wan's, as FlashInfer derives the same."""
    side = 2 * (head_size // 6)
    return VIDEO_GRIDS.get(tokens, (1, 1, tokens)), (head_size - 2 * side, side, side)


def _angles(tokens: int, head_size: int) -> Tensor:
    grid, channels = axes(tokens, head_size)
    positions = torch.cartesian_prod(*(torch.arange(size) for size in grid))
    rates = [10000 ** -(torch.arange(0, width, 2) / width) for width in channels]
    return torch.cat([positions[:, axis, None] * rates[axis] for axis in range(3)], dim=1)


def _inputs(fn: Callable[..., Any], b: int, s: int, h: int, d: int) -> list[Tensor]:
    def randn(*shape: int, count: int = 1) -> list[Tensor]:
        return [torch.randn(shape, dtype=torch.bfloat16) for _ in range(count)]

    def tables(angles: Tensor) -> list[Tensor]:
        return [angles.cos(), angles.sin()]

    c, angles = h * d, _angles(s, d)
    adjacent = tables(angles.repeat_interleave(2, dim=1)[None, :, None])
    halves = tables(angles.repeat(1, 2)[None, :, None])
    head_weights, row_weights = randn(d, count=2), randn(c, count=2)
    match fn:
        case sp.flux:
            return randn(b, s, h, d, count=2) + head_weights + adjacent
        case sp.qwen3:
            narrow = [table[:, :, 0].bfloat16() for table in halves]
            return randn(b, s, h, d) + randn(b, s, h // 4, d) + head_weights + narrow
        case sp.qwen_image:
            return [*randn(b, s, h, d, count=2), *head_weights, torch.complex(*tables(angles))]
        case sp.wan:
            return randn(b, s, c, count=2) + row_weights + adjacent
        case sp.ltx2:
            per_head = [table.swapaxes(1, 2) for table in tables(torch.randn(b, s, h, d // 2))]
            return randn(b, s, c, count=2) + row_weights + per_head
        case sp.packed_across:
            return randn(b, s, 3 * c) + row_weights + halves
        case sp.packed_head:
            return randn(b, s, 3 * c) + head_weights + adjacent
        case sp.single_across:
            return randn(b, s, c) + randn(c) + halves
        case sp.single_norm | quantised.rms:
            return randn(b, s, c) + randn(c)
        case sp.rope | sp.rope_fed | sp.rope_then:
            return randn(b, s, h, d, count=2) + adjacent
        case sp.rope_halves:
            return randn(b, s, h, d, count=2) + halves
        case sp.norm | sp.norm_fed:
            return randn(b, s, h, d, count=2) + head_weights
        case sp.rope_cat | sp.norm_cat:
            operands = adjacent if fn is sp.rope_cat else head_weights
            return randn(b, s, h, d, count=2) + operands + randn(b, 256, h, d, count=2)
        case sp.adaln | sp.adaln_fed | quantised.adaln:
            return randn(b, s, c) + randn(b, 1, c, count=2)
        case sp.gated | quantised.gated:
            return randn(b, s, c, count=2) + randn(b, 1, c, count=3)
        case sp.per_token:
            return [*randn(b, s, c, count=2), torch.randn(1, 6, c), *randn(b, s, 6, c)]
        case sp.sandwich:
            return randn(b, s, c, count=2) + randn(b, 1, c, count=2) + row_weights
        case sp.linear_gelu:
            return [*randn(b, s, c), randn(4 * c, c)[0] * c**-0.5, *randn(4 * c)]
        case quantised.plain | quantised.groups:
            return randn(b, s, c)
        case quantised.gelu | quantised.exact_gelu:
            return randn(b, s, 4 * c)
        case quantised.swiglu:
            return randn(b, s, 3 * c, count=2)
        case quantised.cat_gelu:
            return randn(b, s, c) + randn(b, s, 4 * c)
        case quantised.cat_swiglu:
            return randn(b, s, c) + randn(b, s, 6 * c)
        case quantised.int32_gelu:
            product = (torch.randn(b, s, 4 * c) * 2**16).int()
            return [product, (1 + torch.rand(b, s, 1)) * 2**-17, *randn(4 * c, count=2)]
    raise ValueError(f"no inputs for {fn.__name__}")
