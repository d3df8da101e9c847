"""What the ops that have sinks share: their checks, results and C++ types."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fx_fusion._ends import steps
from fx_fusion._forms.common import Coefficient
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.nibbles import NANS
from fx_fusion._forms.sink import (
    BYTE_SCALE_DTYPES,
    CODE_DTYPES,
    E2M1,
    GROUPS,
    SCALE_DTYPES,
    TILE_ROWS,
    TILE_SCALES,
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
        checks.check_dtype(
            "scales", scale.dtype, BYTE_SCALE_DTYPES if scale.swizzled else SCALE_DTYPES
        )
        steps.check(scale.steps)
    if codes := sink.codes:
        checks.check_dtype("codes", codes.dtype, (E2M1,) if codes.nibbles else CODE_DTYPES)
        checks.check_dtype("rounded_to", codes.rounded_to or torch.float32, ACTIVATION_DTYPES)
        steps.check(codes.steps)
        _check_nibbles(codes, widths)
        low, high = replace(codes, saturate=False).bounds
        require(low < high, "low", f"a number below high, {high}", low)
        for bound in (x for x in (codes.low, codes.high) if isinstance(x, Strided)):
            require(codes.dtype.is_floating_point, bound.name, "a number for int8", "a tensor")
            checks.check_operand(bound, ())
        if isinstance(codes.given, Strided):
            checks.check_operand(codes.given, shape)


def _check_nibbles(codes: Codes[Strided], widths: Sequence[int]) -> None:
    if codes.nibbles is None:
        return
    nans, others = codes.nibbles.nans, (codes.to_integer, codes.saturate)
    are_codes = len(nans) == len(NANS) and all(0 <= each < 16 for each in nans)
    require(are_codes, "nans", f"{len(NANS)} codes of 4 bits", nans)
    require(not any(others), "codes", "neither to_integer nor saturate for e2m1", others)
    require(all(each % 2 == 0 for each in widths), "codes", "even widths for e2m1", widths)


def result(
    output: Stored,
    sinks: Sequence[Sink[Strided] | None],
    shape: Sequence[int],
    pieces: list[Strided],
) -> tuple[Result, list[Strided]]:
    """One of a `Family`'s results, which joins these pieces along the tokens."""
    *rows, width = shape
    sink = sinks[output.value] if output.kind in ("codes", "scale") else None
    if sink and output.kind == "scale":
        width = _groups(sink, width)
        if sink.scales[output.scale].swizzled:
            count = _filled_up(math.prod(rows), TILE_ROWS) * _filled_up(width, TILE_SCALES)
            return Result.dense([count], output.dtype), []
    elif sink and sink.codes:
        width //= sink.codes.in_a_byte
    return Result.dense((*rows, width), output.dtype), pieces


def _groups(sink: Sink[Strided], width: int) -> int:
    return width // sink.group if sink.group else 1


def _filled_up(count: int, tile: int) -> int:
    return (count + tile - 1) // tile * tile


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
    shape: Sequence[int],
    start: int = 0,
) -> list[str]:
    """The `Sink` of `csrc/ends/sink.cuh` for each value. `targets` follow the results.

    They are the piece from token `start` on, of values that have `shape`.
    """
    target = {
        (output.kind, output.value, output.scale): tensor
        for output, tensor in zip(outputs_of(values), targets, strict=True)
    }
    steps_type, types = steps.speller(program), []
    for index, (dtype, sink) in enumerate(values):
        kept = program.activation(target.get(("value", index, 0)))
        sink = sink or Sink(None)
        parts = [ABSENT]
        if codes := sink.codes:
            parts = [
                _codes_type(program, codes, steps_type(codes.steps), target["codes", index, 0])
            ]
        for at, scale in enumerate(sink.scales):
            tensor = target["scale", index, at]
            if scale.swizzled:
                *_, second, tokens = (1, *shape[:-1])
                words = program.words(start, second * tokens, tokens, math.prod(shape[:-1]))
                out = template(
                    "Swizzled", TYPES[tensor.dtype], tensor.slot, words, _groups(sink, shape[-1])
                )
            else:
                out = template("InRows", program.scalars(tensor, varies=True))
            is_rounded = scale.steps[-1:] == (Operation("round", scale.dtype),)  # as the store does
            parts.append(
                template("Scale", out, steps_type(scale.steps[: -1 if is_rounded else None]))
            )
        types.append(template("Sink", TYPES[dtype], kept, sink.group or 0, *parts))
    return types


def _codes_type(program: Program, codes: Codes[Strided], factor: str, target: Strided) -> str:
    cast, given, by_column = _cast_type(program, codes), ABSENT, False
    if isinstance(codes.given, Strided):
        given = program.coefficient(Coefficient((codes.given,)))
        by_column = codes.given.varies_by_column
    elif codes.given is not None:
        given = template("Coefficient", program.scalar(codes.given), False)
    out = program.activation(target)
    return template("Codes", out, given, by_column, factor, codes.multiply, cast)


def _cast_type(program: Program, codes: Codes[Strided]) -> str:
    rounded_to = TYPES[codes.rounded_to or torch.float32]
    if nibbles := codes.nibbles:
        ends = codes.low, codes.high
        clamps = [program.operand(x) if isinstance(x, Strided) else program.scalar(x) for x in ends]
        choices = nibbles.nans[1], nibbles.first_is_high, nibbles.has_negative_zero
        return template("Nibbles", rounded_to, *clamps, *choices)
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
    return template("Cast", rounded_to, codes.to_integer, *clamps, saturates)
