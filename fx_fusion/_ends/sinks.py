"""What the ops that have sinks share: their checks, results and C++ types."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fx_fusion._forms.common import Coefficient
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.sink import (
    CODE_DTYPES,
    GROUPS,
    Codes,
    Operation,
    Sink,
    Stored,
    outputs_of,
    range_of,
)
from fx_fusion._library import checks
from fx_fusion._library.checks import require
from fx_fusion._library.family import Result
from fx_fusion._runtime.program import ABSENT, TYPES, Program, template
from fx_fusion._runtime.strided import Strided


def check(sink: Sink[Strided] | None, shape: Sequence[int], widths: Sequence[int]) -> None:
    """`widths` are those of the pieces that lie side by side in a result of `shape`."""
    if sink is None:
        return
    require(sink.codes or sink.scales, "sink", "codes or scales", "neither")
    if (group := sink.group) is not None:
        require(group in GROUPS, "group", f"one of {GROUPS}", group)
        for width in widths:
            require(width % group == 0, "group", f"a divisor of the {width} channels", group)
    for scale in sink.scales:
        checks.check_dtype("scales", scale.dtype, ACTIVATION_DTYPES)
        _check_steps(scale.steps)
    if codes := sink.codes:
        checks.check_dtype("codes", codes.dtype, CODE_DTYPES)
        checks.check_dtype("rounded_to", codes.rounded_to or torch.float32, ACTIVATION_DTYPES)
        _check_steps(codes.steps)
        low, high = replace(codes, saturate=False).bounds
        require(low < high, "low", f"a number below high, {high}", low)
        for bound in (x for x in (codes.low, codes.high) if isinstance(x, Strided)):
            require(codes.dtype.is_floating_point, bound.name, "a number for int8", "a tensor")
            checks.check_operand(bound, ())
        if isinstance(codes.given, Strided):
            checks.check_operand(codes.given, shape)


def _check_steps(steps: Sequence[Operation[Strided]]) -> None:
    for step in steps:
        if step.kind == "round":
            require(step.value in ACTIVATION_DTYPES, "steps", "a dtype to round to", step)
        elif step.kind == "reciprocal":
            require(step.value is None, "steps", "a reciprocal with no value", step)
        elif isinstance(step.value, Strided):
            checks.check_operand(step.value, ())
        else:
            require(isinstance(step.value, int | float), "steps", "a number as the value", step)


def result(output: Stored, sinks: Sequence[Sink[Strided] | None], shape: Sequence[int]) -> Result:
    if output.kind == "scale" and (sink := sinks[output.value]):
        shape = (*shape[:-1], shape[-1] // sink.group if sink.group else 1)
    return Result.dense(shape, output.dtype)


def of_tokens(sink: Sink[Strided] | None, start: int, tokens: int) -> Sink[Strided] | None:
    """The sink of one piece of a result that is joined along the tokens."""
    if not (sink and (codes := sink.codes) and isinstance(given := codes.given, Strided)):
        return sink
    if len(given.shape) < 2 or given.shape[-2] == 1:
        return sink
    return replace(sink, codes=replace(codes, given=given.narrow(-2, start, tokens)))


def plain(program: Program, target: Strided | None) -> str:
    """The `Sink` that only stores, or with None does nothing."""
    dtype = target.dtype if target else torch.float32
    return template("Sink", TYPES[dtype], program.activation(target), 0, ABSENT)


def spell(
    program: Program,
    values: Sequence[tuple[torch.dtype, Sink[Strided] | None]],
    targets: Sequence[Strided],
) -> list[str]:
    """The `Sink` of `csrc/ends/sink.cuh` for each value. `targets` follow the results."""
    target = {
        (output.kind, output.value, output.scale): tensor
        for output, tensor in zip(outputs_of(values), targets, strict=True)
    }

    @functools.cache  # with the same words, the compiler sees what two chains have in common
    def step_type(step: Operation[Strided]) -> str:
        if isinstance(step.value, torch.dtype):
            return template("RoundTo", TYPES[step.value])
        if step.value is None:
            return "Reciprocal"
        is_tensor = isinstance(step.value, Strided)
        value: Any = program.operand if is_tensor else program.scalar
        return template("Step", f"StepKind::{step.kind}", value(step.value))

    types = []
    for index, (dtype, sink) in enumerate(values):
        kept = program.activation(target.get(("value", index, 0)))
        sink = sink or Sink(None)
        parts = [ABSENT]
        if sink.codes:
            steps = template("Steps", *map(step_type, sink.codes.steps))
            parts = [_codes_type(program, sink.codes, steps, target["codes", index, 0])]
        for at, scale in enumerate(sink.scales):
            out = program.scalars(target["scale", index, at], varies=True)
            parts.append(template("Scale", out, template("Steps", *map(step_type, scale.steps))))
        types.append(template("Sink", TYPES[dtype], kept, sink.group or 0, *parts))
    return types


def _codes_type(program: Program, codes: Codes[Strided], steps: str, target: Strided) -> str:
    bounds, limits = codes.bounds, range_of(codes.dtype)
    saturates = limits[0] <= bounds[0] and bounds[1] <= limits[1]
    clamps = []
    for own, bound, limit in zip((codes.low, codes.high), bounds, limits, strict=True):
        if isinstance(own, Strided):
            clamps.append(program.operand(own))
        elif math.isinf(bound) or (saturates and bound == limit):  # the cast sees to it
            clamps.append(ABSENT)
        else:
            clamps.append(program.scalar(int(bound) if codes.dtype == torch.int8 else bound))
    rounded_to = TYPES[codes.rounded_to or torch.float32]
    cast = template("Cast", rounded_to, codes.to_integer, *clamps, saturates)
    given, by_column = ABSENT, False
    if isinstance(codes.given, Strided):
        given = program.coefficient(Coefficient((codes.given,)))
        by_column = codes.given.varies_by_column
    elif codes.given is not None:
        given = template("Coefficient", program.scalar(codes.given), False)
    out = program.activation(target)
    return template("Codes", out, given, by_column, steps, codes.multiply, cast)
