"""`fx_fusion::activation_backward`: an activation's gradient, and its sum over the tokens."""

import math

import torch
from torch import Tensor

from fx_fusion._autograd.family import BackwardFamily, Speller, Values, runs_in
from fx_fusion._ends.functions import FUNCTIONS
from fx_fusion._fusions.linear_gelu.form import ActivationBackward, ColumnsBackward
from fx_fusion._library.checks import require
from fx_fusion._library.family import Result
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Work, tile, widest_vector

_STRIP = 256  # the most columns for one warp
_STRIPS = 2  # that a thread keeps in flight


class ActivationBackwardFamily(BackwardFamily[ActivationBackward[Strided]]):
    name = "activation_backward"
    form_type = ActivationBackward

    def check(self, form: ActivationBackward[Strided]) -> None:
        super().check(form)
        numbers = [piece.x_gradient.result for piece in form.pieces]
        require(numbers == [*range(len(numbers))], "x_gradient", "its piece's number", numbers)

    def check_piece(self, piece: ColumnsBackward[Strided]) -> None:
        shape = piece.gradient.shape
        fits = len(shape) in (2, 3) and shape[-1] > 0
        require(fits, piece.gradient.name, "2 or 3 dimensions, and a channel or more", list(shape))

    def results(self, form: ActivationBackward[Strided]) -> list[tuple[Result, list[Strided]]]:
        results = super().results(form)
        for (_, replaced), piece in zip(results, form.pieces, strict=False):
            replaced.append(piece.gradient)
        return results

    def reference_of(self, piece: ColumnsBackward[Tensor]) -> Values:
        slope = FUNCTIONS[piece.function].slope(piece.x.float(), torch)
        return {piece.x_gradient: piece.gradient.float() * slope}

    def add_tasks(
        self, program: Program, form: ActivationBackward[Strided], outputs: list[list[Strided]]
    ) -> None:
        results = [_in_strips(whole) for (whole,) in outputs]
        tilings = tile([_work(piece, form.run) for piece in form.pieces])
        for piece, tiling in zip(form.pieces, tilings, strict=True):
            spell = Speller(program, tiling, results)
            run = spell.run(piece.gradient.shape[-2], form.run)
            incoming, x = (program.activation(_in_strips(x)) for x in (piece.gradient, piece.x))
            slopes = template("Slope", FUNCTIONS[piece.function].in_cpp, x)
            parts = incoming, slopes, spell.gradient(piece.x_gradient)
            program.add_task(template("ActivationBackward", spell.tile, run, *parts), tiling)


def _in_strips(x: Strided) -> Strided:
    """As `[batch, tokens, strips, width]`."""
    x = x.permute((0, 1, 2))
    return x.in_strips(math.gcd(_STRIP, x.shape[-1]))


def _work(piece: ColumnsBackward[Strided], run: int) -> Work:
    batch, tokens, strips, width = _in_strips(piece.gradient).shape
    vector = widest_vector(max(piece.gradient.dtype.itemsize, piece.x.dtype.itemsize), width)
    return Work((batch, runs_in(tokens, run), strips), width, vector, 1, _STRIPS, streams=True)


functional, in_place = ActivationBackwardFamily().define()
