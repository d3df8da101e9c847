"""`fx_fusion::activation`: activations and gates, their concatenation and its quantiser."""

import itertools
import math

import torch
from torch import Tensor

from fx_fusion._ends import quantiser, sinks
from fx_fusion._ends.functions import FUNCTIONS
from fx_fusion._forms.form import ACTIVATION_DTYPES, Role, tensors_of
from fx_fusion._fusions.activation.form import Activation, Columns
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import TYPES, Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling, Work, tile, vector_for_group

_VECTOR_BYTES = 16  # of the widest input, in one chunk
# The vectors that a thread may hold of a row, the best first, and the most threads for a row. With
# more of those, an SM holds one block, and loads nothing while that one computes.
_FOR_16_BITS = (6, 5, 7, 8, 4), 512
_FOR_GATES = (4, 3, 5), 768
_FOR_32_BITS = (4, 6), 768
_LOADS = 8  # of one piece, that a thread keeps in flight


class ActivationFamily(Family[Activation[Strided]]):
    name = "activation"
    form_type = Activation
    join_dim = -2
    twin_returns = False

    def check(self, form: Activation[Strided]) -> None:
        first = form.pieces[0].x
        for piece in form.pieces:
            _check_piece(piece)
            same = piece.x.shape[:-1] == first.shape[:-1]
            expected = f"{list(first.shape)} but for the channels"
            require(same, piece.x.name, expected, list(piece.x.shape))
        checks.check_width(first.name, sum(_widths(form)))
        checks.check_dtype("dtype", form.dtype, ACTIVATION_DTYPES)
        sinks.check(form.sink, _shape(form), _widths(form))

    def results(self, form: Activation[Strided]) -> list[tuple[Result, list[Strided]]]:
        # One task writes all the pieces of a row, so each result is one piece along the tokens.
        shape, first = _shape(form), form.pieces[0].x
        return [sinks.result(each, [form.sink], shape, [first]) for each in form.outputs]

    def reference(self, form: Activation[Tensor]) -> list[list[Tensor]]:
        value = torch.cat([_reference(piece) for piece in form.pieces], -1)
        return [[result] for result in quantiser.drain([value], [(form.dtype, form.sink)])]

    def add_tasks(
        self, program: Program, form: Activation[Strided], outputs: list[list[Strided]]
    ) -> None:
        tiling, starts = _tiling(form), itertools.accumulate(_widths(form), initial=0)
        pieces = [
            _columns_type(program, piece, start, form.dtype)
            for piece, start in zip(form.pieces, starts, strict=False)
        ]
        targets = [whole for (whole,) in outputs]
        (sink,) = sinks.spell(program, [(form.dtype, form.sink)], targets, _shape(form))
        program.add_task(template("Activation", program.tile(tiling), sink, *pieces), tiling)


def _columns_type(program: Program, piece: Columns[Strided], start: int, dtype: torch.dtype) -> str:
    function, ahead = FUNCTIONS[piece.function].in_cpp, _LOADS // 2 if piece.other else _LOADS
    x = template("Activated", function, TYPES[dtype], program.activation(piece.x, piece.source))
    other = program.activation(piece.other, piece.other_source)
    return template("Columns", start, piece.x.shape[-1], ahead, x, other)


def _widths(form: Activation[Strided]) -> list[int]:
    return [piece.x.shape[-1] for piece in form.pieces]


def _shape(form: Activation[Strided]) -> tuple[int, ...]:
    return (*form.pieces[0].x.shape[:-1], sum(_widths(form)))


def _check_piece(piece: Columns[Strided]) -> None:
    x = piece.x
    checks.check_input(x, piece.source, x.shape)
    require(2 <= len(x.shape) <= 4, x.name, "2 to 4 dimensions", list(x.shape))
    checks.check_width(x.name, x.shape[-1])
    if piece.other is None:
        require(piece.other_source is None, "other_source", "None without other", "a source")
    else:
        checks.check_input(piece.other, piece.other_source, x.shape)


def _reference(piece: Columns[Tensor]) -> Tensor:
    x = FUNCTIONS[piece.function].value(reference.read(piece.x, piece.source), torch)
    return x if piece.other is None else x * reference.read(piece.other, piece.other_source)


def _tiling(form: Activation[Strided]) -> Tiling:
    """Many columns for each thread, to spread the cost of its scale, and few threads idle."""
    *rows, width = _shape(form)
    sizes, widths = (1,) * (3 - len(rows)) + tuple(rows), _widths(form)
    group = (form.sink and form.sink.group) or 0
    itemsize = max(each.dtype.itemsize for each in tensors_of(form, Role.INPUT, Role.STREAM))
    vector = vector_for_group(math.gcd(_VECTOR_BYTES // itemsize, group, *widths), group)
    has_gate = any(piece.other for piece in form.pieces)
    counts, most_lanes = _FOR_32_BITS if itemsize > 2 else _FOR_GATES if has_gate else _FOR_16_BITS
    # Of the quantisers, streaming hints help only one to 4 bits that has no gate.
    streams = not form.sink or bool(form.sink.codes and form.sink.codes.nibbles and not has_gate)
    choices = [Work(sizes, width, vector, n, 1, streams=streams, group=group) for n in counts]
    tilings = [tile([work])[0] for work in choices]

    def cost(tiling: Tiling) -> tuple[int, int]:
        idle = sum(-each % (tiling.lanes * vector) for each in widths)
        return max(tiling.lanes, most_lanes), idle

    return min(tilings, key=cost)


functional = ActivationFamily().define_op(in_place=False)
