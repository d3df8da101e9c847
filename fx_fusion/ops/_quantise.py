"""An activation and its quantiser as a plain function."""

from typing import Any, Literal

import torch
from torch import Tensor

from fx_fusion._forms.codec import Name
from fx_fusion._forms.sink import CODE_DTYPES, Codes, Operation, Scale, Sink, range_of
from fx_fusion._fusions.activation import op as library
from fx_fusion._fusions.activation.form import Activation, Columns
from fx_fusion._library.checks import check_dtype, require
from fx_fusion._torch.tensors import in_graph
from fx_fusion.ops._call import Call

_LEAST_MAXIMUM = 1e-12  # so that a row of zeros gets codes of zero, and not NaN


@in_graph
def quantise(
    x: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    activation: Literal["gelu", "gelu_tanh", "silu"] | None = None,
    gate: Tensor | None = None,
    group: int | None = None,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns `y = activation(x) * gate` into 8-bit codes and their scales, in one launch.

    `y` is rounded to the dtype of `x`. Then, in float32, a scale is `max(amax(abs(y)), 1e-12)` over
    the largest number of `dtype`, and a code is the nearest number of `dtype` to `y / scale`.

    Args:
        x: `[..., C]` with 2 to 4 dimensions, in bf16, fp16 or fp32, with any strides.
        dtype: of the codes: `float8_e4m3fn`, `float8_e5m2` or `int8`.
        activation: None leaves it out.
        gate: broadcasts against `x`. For SwiGLU, `x` and `gate` may be the halves of one tensor.
        group: how many neighbouring channels share a scale, a power of two from 8 to 256 that
            divides `C`. A whole row, by default.
        scale: a static scale that broadcasts against `x`, in place of the computed ones.

    Returns:
        The codes, and the float32 scales as `[..., C / group]` or `[..., 1]`, or else `scale`.
    """
    activations = ("gelu", "gelu_tanh", "silu", None)
    require(activation in activations, "activation", f"one of {activations}", repr(activation))
    require(group is None or scale is None, "group", "None with a given scale", group)
    if not isinstance(group, int | torch.SymInt | None):
        raise TypeError(f"group: expected an int, got {type(group).__name__}")
    call = Call()
    name = call.input("x", x)
    other = None if gate is None else call.operand("gate", gate)
    given = None if scale is None else call.operand("scale", scale)
    sink = plain_sink("dtype", dtype, None if group is None else int(group), given)
    form = Activation((Columns(name, activation or "identity", other),), x.dtype, sink)
    codes, *scales = call.run(library.functional, form, writes=False, differentiable=False)
    return codes, scales[0] if scale is None else scale


def plain_sink(
    argument: str, dtype: torch.dtype, group: int | None = None, given: Name | None = None
) -> Sink[Name]:
    """The quantiser that `quantise` describes."""
    check_dtype(argument, dtype, CODE_DTYPES)
    steps: tuple[Operation[Any], ...] = (
        ()
        if given
        else (Operation("at_least", _LEAST_MAXIMUM), Operation("over", range_of(dtype)[1]))
    )
    codes = Codes(dtype, steps, given, to_integer=dtype == torch.int8, saturate=True)
    return Sink(codes, () if given else (Scale(steps, torch.float32),), group)
