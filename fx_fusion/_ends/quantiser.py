"""A sink in plain PyTorch. For equal values, the kernels give these codes and scales exactly."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fx_fusion._forms.sink import Codes, Operation, Sink, Stored, outputs_of, range_of

_E4M3_OVERFLOW = 464  # half way from the largest number to the next, which is NaN
_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "times": torch.mul,
    "over": torch.div,
    "under": lambda number, value: value / number,
    "plus": torch.add,
    "at_least": torch.maximum,
    "at_most": torch.minimum,
}


def drain(
    tensors: Sequence[Tensor], values: Sequence[tuple[torch.dtype, Sink[Tensor] | None]]
) -> list[Tensor]:
    """The results that `outputs_of(values)` lists, from a float32 tensor for each value."""
    return [_result(each, tensors[each.value], *values[each.value]) for each in outputs_of(values)]


def _result(output: Stored, x: Tensor, dtype: torch.dtype, sink: Sink[Tensor] | None) -> Tensor:
    x = x.to(dtype).float()
    if sink is None or output.kind == "value":
        return x
    group = sink.group or x.shape[-1]
    peaks = x.unflatten(-1, (-1, group)).abs().amax(-1)
    if sink.codes is None or output.kind == "scale":
        return _apply(sink.scales[output.scale].steps, peaks)
    if (given := sink.codes.given) is not None:
        return _encode(x, _apply(sink.codes.steps, _beside(x, given)), sink.codes)
    return _encode(x, _apply(sink.codes.steps, peaks).repeat_interleave(group, -1), sink.codes)


def _apply(steps: Sequence[Operation[Tensor]], number: Tensor) -> Tensor:
    for step in steps:
        if isinstance(step.value, torch.dtype):
            number = number.to(step.value).float()
        elif step.value is None:
            number = number.reciprocal()
        else:
            # As a tensor, because a division by a Python number may run as a product.
            number = _OPERATIONS[step.kind](number, _beside(number, step.value))
    return number


def _beside(x: Tensor, value: Tensor | float) -> Tensor:
    """In float32, with no copy from the host, which a CUDA graph could not hold."""
    if not isinstance(value, Tensor):
        value = x.new_full((), value, dtype=torch.float64)
    return value.float()


def _encode(x: Tensor, factor: Tensor, codes: Codes[Tensor]) -> Tensor:
    """Spells out each overflow, as the cast's own differs between devices and torch versions."""
    x = x * factor if codes.multiply else x / factor
    x = x.to(codes.rounded_to or torch.float32).float()
    x = x.round() if codes.to_integer else x
    x = x if codes.low is None else x.maximum(_beside(x, codes.low))
    x = x if codes.high is None else x.minimum(_beside(x, codes.high))
    x = x.clamp(*range_of(codes.dtype)) if codes.saturate else x
    if codes.dtype == torch.int8:
        x = x.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
    elif codes.dtype == torch.float8_e4m3fn:
        x = x.where(x.abs() <= _E4M3_OVERFLOW, torch.nan)
    return x.to(codes.dtype)
