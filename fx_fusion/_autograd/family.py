"""What the backward ops share. Each result belongs to one `Gradient` of one piece."""

import abc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fx_fusion._ends import sinks
from fx_fusion._ends.runs import LONGEST_RUN
from fx_fusion._forms.form import ACTIVATION_DTYPES, Role, tensors_of
from fx_fusion._forms.gradient import Gradient, NormBackward, gradients_of
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import F, Family, Result
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling

NO_STEP = "NoStep"
TOKENS_SECOND = (1, 2, 0, 3)  # rows of `[batch, tokens]`, as `csrc/core/run.cuh` has them

Values = dict[Gradient | None, Tensor]  # for each token. Under None is what nobody asked for


class BackwardFamily(Family[F]):
    twin_returns = True

    def __init_subclass__(cls) -> None:
        cls.join_dim = cls.form_type.token_dim  # type: ignore[attr-defined]

    @abc.abstractmethod
    def check_piece(self, piece: Any) -> None:
        """Raises unless the kernel can run it. All its large tensors have one shape by now."""

    @abc.abstractmethod
    def reference_of(self, piece: Any) -> Values:
        """Each gradient that the piece asks for, in float32 and before any sum."""

    def check(self, form: Any) -> None:
        require(1 <= form.run <= LONGEST_RUN, "run", f"1 to {LONGEST_RUN} tokens", form.run)
        numbers = form.numbers
        is_numbered = numbers and numbers == list(range(len(numbers)))
        require(is_numbered, "results", "at least one, and each number from 0 on once", numbers)
        for gradient in gradients_of(form):
            checks.check_dtype("gradient", gradient.dtype, ACTIVATION_DTYPES)
        for piece in form.pieces:
            require([*tensors_of(piece, Role.INPUT)], "pieces", "a gradient in each", "none")
            for x in tensors_of(piece, Role.INPUT, Role.STREAM):
                checks.check_dtype(x.name, x.dtype, ACTIVATION_DTYPES)
                shape = shape_of(piece)
                require(x.shape == shape, x.name, f"shape {list(shape)}", list(x.shape))
            self.check_piece(piece)

    def results(self, form: Any) -> list[tuple[Result, list[Strided]]]:
        results: dict[Any, Result] = {}
        for piece in form.pieces:
            for each in gradients_of(piece):
                shape = list(shape_of(piece))
                results[each.result] = Result.dense(shape, each.dtype)
                if each.sums is not None:
                    shape[self.join_dim] = runs_in(shape[self.join_dim], form.run)
                    results[each.sums] = Result.dense(shape, torch.float32)
        return [(results[number], []) for number in sorted(results.keys() - {None})]

    def reference(self, form: Any) -> list[list[Tensor]]:
        results: dict[Any, Tensor] = {}
        for piece in form.pieces:
            values = self.reference_of(piece)
            for each in gradients_of(piece):
                results[each.result] = values[each]
                if each.sums is not None:
                    results[each.sums] = self._summed(values[each], form.run)
        return [[results[number]] for number in sorted(results.keys() - {None})]

    def _summed(self, value: Tensor, run: int) -> Tensor:
        dim, tokens = self.join_dim, value.shape[self.join_dim]
        runs = runs_in(tokens, run)
        padded = torch.nn.functional.pad(value, (0, 0) * (-1 - dim) + (0, runs * run - tokens))
        return padded.unflatten(dim, (run, runs)).sum(dim - 1)


class Speller:
    """The C++ types of one backward task: its run, its sinks and its norms."""

    def __init__(self, program: Program, tiling: Tiling, results: Sequence[Strided]) -> None:
        self.program, self.tiling, self.tile = program, tiling, program.tile(tiling)
        self._results = results

    def run(self, tokens: int, length: int) -> str:
        return self.program.run(self.tiling, tokens, runs_in(tokens, length), length)

    def gradient(self, gradient: Gradient | None) -> str:
        numbers = (gradient.result, gradient.sums) if gradient else (None, None)
        out, sums = (None if number is None else self._results[number] for number in numbers)
        sink = sinks.plain(self.program, out)
        return template("Summed", self.tile, sink, self.program.activation(sums))

    def norm(self, form: NormBackward[Strided] | None) -> str:
        if form is None:
            return NO_STEP
        gradients = map(self.gradient, (form.weight_gradient, form.bias_gradient))
        forward = self.program.norm(form.norm, self.tiling)
        return template("NormBackward", self.tile, forward, *gradients)


def shape_of(piece: Any) -> tuple[int, ...]:
    return tuple(next(tensors_of(piece, Role.INPUT)).shape)


def runs_in(tokens: int, run: int) -> Any:
    """Never one, for torch compiles anew when a size becomes 1."""
    return 0 if guard_or_false(tokens == 0) else torch.sym_max((tokens + run - 1) // run, 2)


def through_norm(gradient: Tensor, x: Tensor, form: NormBackward[Tensor], values: Values) -> Tensor:
    """The gradient of the norm's input `x`. Those of its weight and bias go into `values`."""
    norm = form.norm
    dims = (-2, -1) if norm.across_heads else (-1,)
    unit = reference.normalise(x, replace(norm, weight=None, bias=None, gain=1.0))
    values[form.bias_gradient] = gradient
    values[form.weight_gradient] = gradient * norm.gain * unit
    gradient = reference.affine(gradient * norm.gain, norm.weight)
    eps = norm.eps.float() if isinstance(norm.eps, Tensor) else x.new_full((), norm.eps)
    if norm.kind == "l2":
        length = x.square().sum(dims, keepdim=True).sqrt()
        along = (gradient * unit).sum(dims, keepdim=True)
        return torch.where(length < eps, gradient / eps, (gradient - unit * along) / length)
    along = (gradient * unit).mean(dims, keepdim=True)
    if norm.kind == "layer":
        x, gradient = (each - each.mean(dims, keepdim=True) for each in (x, gradient))
    return (gradient - unit * along) * (x.square().mean(dims, keepdim=True) + eps).rsqrt()
