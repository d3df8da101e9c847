"""Makes a case's tensors in awkward layouts, and checks what an op did to their memory."""

import torch
from eager_quantisers import assert_same_bits
from float64_formulas import GRADIENT_UNITS, UNIT, Exact, assert_rounds_to

SENTINEL = 0x7B  # huge but finite in every float type, so that a stray read spoils a result
RING = 64  # elements, which keeps the alignment


def _strides(shape, order, pad=0, step=1):
    strides = [0] * len(shape)
    for dim in reversed(order):
        strides[dim] = step
        step, pad = step * max(shape[dim], 1) + pad, 0
    return strides


def _layout(name, shape):
    """The strides, and the elements in front of the tensor and behind it."""
    dims = list(range(len(shape)))
    return {
        "dense": (_strides(shape, dims), 0, 0),
        "ringed": (_strides(shape, dims, pad=8), RING, RING),
        "shifted": (_strides(shape, dims), 1, 0),
        "shifted_by_2": (_strides(shape, dims), 2, 0),
        "shifted_by_4": (_strides(shape, dims), 4, 0),
        "odd_rows": (_strides(shape, dims, pad=1), RING, RING),
        "stepped": (_strides(shape, dims, step=2), RING, RING),
        "transposed": (_strides(shape, dims[::-1]), 0, 0),
    }[name]


class Workspace:
    """With `checking` off, a case only makes its calls."""

    def __init__(self, device, *, checking=True):
        self.device = device
        self._checking = checking
        self._generator = torch.Generator().manual_seed(0)
        self._buffers = []
        self._before = []

    def random(self, shape, dtype, layout="dense"):
        drawn = torch.complex128 if dtype.is_complex else torch.float64
        values = torch.randn(shape, dtype=drawn, generator=self._generator)
        strides, front, back = _layout(layout, shape)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        count = front + (span if all(shape) else 0) + back
        buffer = torch.empty(count, dtype=dtype, device=self.device)
        buffer.view(torch.uint8).fill_(SENTINEL)
        self._buffers.append(buffer)
        tensor = buffer.as_strided(shape, strides, front)
        return tensor.copy_(values > 0 if dtype == torch.bool else values)

    def remember(self):
        """Call just before the op."""
        self._before = [each.view(torch.uint8).clone().view(each.dtype) for each in self._buffers]

    def assert_untouched(self, *, but=()):
        """Every byte is as remembered, other than those of the tensors in `but`."""
        for buffer, before in zip(self._buffers, self._before, strict=True):
            for x in but:
                if x.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr():
                    before.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(x)
            same = torch.equal(buffer.view(torch.uint8), before.view(torch.uint8))
            assert same, f"a stray write to a buffer of {len(buffer)} {buffer.dtype}"

    def assert_result(self, got, want, dtype):
        assert got.device.type == torch.device(self.device).type
        if self._checking:
            assert_rounds_to(got, want, dtype)

    def assert_gradient(self, got, want, dtype):
        """A gradient's terms cancel, so its float32 error goes by the largest value in it."""
        slack = GRADIENT_UNITS * UNIT * want.nan_to_num(0).abs().max() if want.numel() else 0
        self.assert_result(got, Exact(want, torch.zeros_like(want) + slack), dtype)

    def assert_bits(self, got, want):
        assert got.device.type == torch.device(self.device).type
        if self._checking:
            assert_same_bits(got, want)
