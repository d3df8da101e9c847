"""The operations of a quantiser's scale: their checks, their reference and their C++ types."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fx_fusion._forms.sink import SCALE_DTYPES, Earlier, Operation
from fx_fusion._library import checks
from fx_fusion._library.checks import require
from fx_fusion._runtime.program import TYPES, Program, bits_of, template
from fx_fusion._runtime.strided import Strided

_E4M3_OVERFLOW = 464  # half way from the largest number to the next, which is NaN
_Table = dict[str, Callable[..., Tensor]]

_ON_BOTH: _Table = {
    "take": lambda s, value: value,
    "times": torch.mul,
    "plus": torch.add,
    "at_least": lambda s, value: torch.where((s < value) | value.isnan(), value, s),
    "at_most": lambda s, value: torch.where((s > value) | value.isnan(), value, s),
    "equals": lambda s, value: (s == value).int(),
    "below": lambda s, value: (s < value).int(),
}
_ON_FLOATS: _Table = {
    **_ON_BOTH,
    "over": torch.div,
    "under": lambda s, value: value / s,
    "power_of": lambda s, value: value**s,
    "reciprocal": torch.reciprocal,
    "log2": torch.log2,
    "exp2": torch.exp2,
    "ceil": torch.ceil,
    "floor": torch.floor,
    "nearest": torch.round,
    "convert": lambda s: truncated(s),
    "round": lambda s, dtype: cast(s, dtype).float(),
}
_ON_INTEGERS: _Table = {
    **_ON_BOTH,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "convert": Tensor.float,
}
_WITHOUT_A_VALUE = "reciprocal", "log2", "exp2", "ceil", "floor", "nearest", "convert"


def check(steps: Sequence[Operation[Strided]]) -> None:
    for done, step in enumerate(steps):
        value, kinds = step.value, _ON_INTEGERS if step.on_integers else _ON_FLOATS
        require(step.kind in kinds, "steps", f"one of {tuple(kinds)}", step)
        for earlier in (each for each in (value, step.when) if isinstance(each, Earlier)):
            require(0 <= earlier.count <= done, "steps", "an earlier step", step)
        if step.kind == "round":
            is_a_float = value in SCALE_DTYPES and value != torch.uint8
            require(is_a_float, "steps", "a dtype to round to", step)
        elif step.kind in _WITHOUT_A_VALUE:
            require(value is None, "steps", f"a {step.kind} with no value", step)
        elif step.kind.startswith("shift"):
            require(type(value) is int and 0 <= value < 32, "steps", "a shift of 0 to 31", step)
        elif step.on_integers:
            fits = type(value) is int and -(2**31) <= value < 2**31
            require(fits or isinstance(value, Earlier), "steps", "an int32 as the value", step)
        elif isinstance(value, Strided):
            checks.check_operand(value, ())
        else:
            is_a_number = isinstance(value, int | float | Earlier)
            require(is_a_number, "steps", "a number as the value", step)


def apply(steps: Sequence[Operation[Tensor]], start: Tensor) -> Tensor:
    """The bits of the result, in a float32."""
    held = [start]
    for step in steps:
        s, value, dtype = held[-1], step.value, torch.int32 if step.on_integers else torch.float32
        if isinstance(value, Earlier):
            value = held[value.count].view(dtype)
        elif isinstance(value, int | float | Tensor):
            # As a tensor, because a division by a Python number may run as a product.
            value = s.new_full((), value, dtype=dtype) if step.on_integers else beside(s, value)  # type: ignore[arg-type]
        function = (_ON_INTEGERS if step.on_integers else _ON_FLOATS)[step.kind]
        result = function(s.view(dtype), *([] if value is None else [value])).view(torch.float32)
        is_done = held[step.when.count].view(torch.int32) != 0 if step.when else None
        held.append(result.expand_as(s) if is_done is None else result.where(is_done, s))
    return held[-1]


def beside(x: Tensor, value: Tensor | float) -> Tensor:
    """In float32, with no copy from the host, which a CUDA graph could not hold."""
    if not isinstance(value, Tensor):
        value = x.new_full((), value, dtype=torch.float64)
    return value.float()


def truncated(x: Tensor) -> Tensor:
    """To int32, as a GPU does it."""
    return x.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Spells out the ends of a range, where casts differ between devices and torch versions."""
    if dtype == torch.float8_e4m3fn:
        x = x.masked_fill(x.abs() > _E4M3_OVERFLOW, torch.nan)
    elif dtype == torch.float8_e8m0fnu:
        x = x.masked_fill(x.abs() < 1.5 * 2**-127, 0)
    return (truncated(x) if dtype == torch.int8 else x).to(dtype)


def speller(program: Program) -> Callable[[Sequence[Operation[Strided]]], str]:
    """Spells `Steps`. Equal values share their words, so the compiler sees what chains share."""
    word, operand = functools.cache(program.words), functools.cache(program.operand)

    def value_type(step: Operation[Strided]) -> str:
        value: Any = step.value
        if isinstance(value, Earlier):
            return template("Earlier", value.count)
        if isinstance(value, Strided):
            return operand(value)
        return template("Scalar", word(value % 2**32 if step.on_integers else bits_of(value)))

    def step_type(step: Operation[Strided]) -> str:
        if isinstance(step.value, torch.dtype):
            done = template("RoundTo", TYPES[step.value])
        else:
            value = template("Earlier", 0) if step.value is None else value_type(step)
            name = "IntegerStep" if step.on_integers else "Step"
            done = template(name, f"StepKind::{step.kind}", value)
        return template("When", step.when.count, done) if step.when else done

    return lambda steps: template("Steps", *map(step_type, steps))
