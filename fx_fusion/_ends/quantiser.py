"""A sink in plain PyTorch. For equal values, the kernels give these codes and scales exactly."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_fusion._ends.steps import apply, beside, cast
from fx_fusion._forms.nibbles import packed
from fx_fusion._forms.sink import (
    TILE_ROWS,
    TILE_SCALES,
    Codes,
    Scale,
    Sink,
    Stored,
    outputs_of,
    range_of,
)


def drain(
    tensors: Sequence[Tensor], values: Sequence[tuple[torch.dtype, Sink[Tensor] | None]]
) -> list[Tensor]:
    """The results that `outputs_of(values)` lists, from a float32 tensor for each value."""
    return [_result(each, tensors[each.value], *values[each.value]) for each in outputs_of(values)]


def _result(output: Stored, x: Tensor, dtype: torch.dtype, sink: Sink[Tensor] | None) -> Tensor:
    x = x.where(x.isnan(), x.to(dtype).float())  # the code of a NaN in e2m1 follows its bits
    if sink is None or output.kind == "value":
        return x
    group = sink.group or x.shape[-1]
    peaks = x.unflatten(-1, (-1, group)).abs().amax(-1)
    if sink.codes is None or output.kind == "scale":
        return _scales(peaks, sink.scales[output.scale])
    if (given := sink.codes.given) is not None:
        return _encode(x, apply(sink.codes.steps, beside(x, given)), sink.codes)
    return _encode(x, apply(sink.codes.steps, peaks).repeat_interleave(group, -1), sink.codes)


def _scales(peaks: Tensor, scale: Scale[Tensor]) -> Tensor:
    scales = apply(scale.steps, peaks)
    if scale.dtype == torch.uint8:
        scales = scales.view(torch.int32).to(torch.uint8)
    elif scale.dtype.itemsize == 1:
        scales = cast(scales, scale.dtype)
    return (
        _swizzled(scales.view(torch.uint8).flatten(0, -2)).view(scale.dtype)
        if scale.swizzled
        else scales
    )


def _swizzled(scales: Tensor) -> Tensor:
    rows, columns = scales.shape
    whole = F.pad(scales, (0, -columns % TILE_SCALES, 0, -rows % TILE_ROWS))
    tiles = whole.unflatten(1, (-1, TILE_SCALES)).unflatten(0, (-1, TILE_ROWS // 32, 32))
    return tiles.permute(0, 3, 2, 1, 4).flatten()


def _encode(x: Tensor, factor: Tensor, codes: Codes[Tensor]) -> Tensor:
    x = x * factor if codes.multiply else x / factor
    x = x.to(codes.rounded_to or torch.float32).float()
    x = x.round() if codes.to_integer else x
    x = x if codes.low is None else x.maximum(beside(x, codes.low))
    x = x if codes.high is None else x.minimum(beside(x, codes.high))
    if codes.nibbles:
        return packed(x, codes.nibbles)
    return cast(x.clamp(*range_of(codes.dtype)) if codes.saturate else x, codes.dtype)
