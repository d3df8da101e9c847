"""`fx_fusion::adaln_backward`, and the gradient of `adaln` that calls it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fx_fusion._autograd.family import (
    NO_STEP,
    TOKENS_SECOND,
    BackwardFamily,
    Speller,
    Values,
    runs_in,
    shape_of,
    through_norm,
)
from fx_fusion._autograd.formula import Formula
from fx_fusion._autograd.requests import Requests, Variable, same_sizes
from fx_fusion._forms.form import Role, map_tensors, tensors_of
from fx_fusion._fusions.adaln.form import (
    AdaLN,
    AdaLNBackward,
    BranchBackward,
    ModulationBackward,
    Residual,
    Rows,
    RowsBackward,
)
from fx_fusion._fusions.adaln.op import AdaLNFamily
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Work, tile, widest_vector

_CHUNKS = 2  # the 16-byte loads that a thread keeps in flight, of each of up to six tensors


class AdaLNBackwardFamily(BackwardFamily[AdaLNBackward[Strided]]):
    name = "adaln_backward"
    form_type = AdaLNBackward

    def check_piece(self, piece: RowsBackward[Strided]) -> None:
        shape, branch = shape_of(piece), piece.branch or BranchBackward(None)
        require(2 <= len(shape) <= 4, "gradient", "2 to 4 dimensions", list(shape))
        checks.check_width("gradient", shape[-1])
        given = [bool(each) for each in (piece.total, piece.norm, piece.modulations)]
        require(len(set(given)) == 1, "total, norm and modulations", "all or none", given)
        is_read = branch.norm or branch.gate_gradient
        require(branch.x or not is_read, "x", "a tensor, for a norm or the gate's gradient", None)
        can_add = not piece.adds_branch or (piece.total and branch.x)
        require(can_add, "adds_branch", "False without a total and a branch's x", True)
        for each in filter(None, (piece.norm, branch.norm)):
            require(not each.norm.across_heads, "norm", "one over the last dimension", each.norm)
            checks.check_norm(each.norm, shape)
        for coefficient in (branch.gate, *(each.scale for each in piece.modulations)):
            checks.check_coefficient(coefficient, shape)

    def reference_of(self, piece: RowsBackward[Tensor]) -> Values:
        values: Values = {}
        parts = [] if piece.passed is None else [piece.passed.float()]
        branch = piece.branch or BranchBackward(None)
        if branch.x is not None:
            x = branch.x.float()
            ungated = reference.normalise(x, branch.norm.norm if branch.norm else None)
        if piece.norm and piece.total is not None:
            total, scaled = piece.total.float(), []
            if piece.adds_branch:
                total = total + reference.affine(ungated, branch.gate)
            for each in piece.modulations:
                values[each.shift_gradient] = own = each.gradient.float()
                values[each.scale_gradient] = own * reference.normalise(total, piece.norm.norm)
                scaled.append(reference.affine(own, each.scale))
            parts.append(through_norm(torch.stack(scaled).sum(0), total, piece.norm, values))
        values[piece.total_gradient] = gradient = torch.stack(parts).sum(0)
        values[branch.x_gradient] = gated = reference.affine(gradient, branch.gate)
        if branch.x is not None:
            values[branch.gate_gradient] = gradient * ungated
            if branch.norm:
                values[branch.x_gradient] = through_norm(gated, x, branch.norm, values)
        return values

    def add_tasks(
        self, program: Program, form: AdaLNBackward[Strided], outputs: list[list[Strided]]
    ) -> None:
        pieces = map_tensors(form.pieces, lambda x, _: x.permute(TOKENS_SECOND))
        results = [whole.permute(TOKENS_SECOND) for (whole,) in outputs]
        for piece, tiling in zip(pieces, tile([_work(x, form.run) for x in pieces]), strict=True):
            spell = Speller(program, tiling, results)
            run = spell.run(shape_of(piece)[1], form.run)
            tensors = map(program.activation, (piece.total, piece.passed))
            steps = [
                piece.adds_branch,
                spell.gradient(piece.total_gradient),
                spell.norm(piece.norm),
                _branch_type(spell, piece.branch),
                *(_modulation_type(spell, each) for each in piece.modulations),
            ]
            program.add_task(template("AdaLNBackward", spell.tile, run, *tensors, *steps), tiling)


def _modulation_type(spell: Speller, form: ModulationBackward[Strided]) -> str:
    incoming, scale = spell.program.activation(form.gradient), spell.program.coefficient(form.scale)
    gradients = map(spell.gradient, (form.scale_gradient, form.shift_gradient))
    return template("ModulationBackward", spell.tile, incoming, scale, *gradients)


def _branch_type(spell: Speller, form: BranchBackward[Strided] | None) -> str:
    if form is None:
        return NO_STEP
    x = spell.program.activation(form.x), spell.gradient(form.x_gradient)
    gate = spell.program.coefficient(form.gate), spell.gradient(form.gate_gradient)
    return template("BranchBackward", spell.tile, *x, spell.norm(form.norm), *gate)


def _work(piece: RowsBackward[Strided], run: int) -> Work:
    first, tokens, items, width = shape_of(piece)
    itemsize = min(x.dtype.itemsize for x in tensors_of(piece, Role.INPUT, Role.STREAM))
    sizes = (first, runs_in(tokens, run), items)
    return Work(sizes, width, widest_vector(itemsize, width), _CHUNKS, 1, streams=run > 1)


class AdaLNFormula(Formula[AdaLN[Variable]]):
    name = AdaLNFamily.name

    def inputs_of_results(self, form: AdaLN[Variable]) -> list[Any]:
        require(not any(form.sinks), "quantise", "None where a gradient is needed", "8-bit codes")
        sums = tuple((piece.x, piece.source, piece.residual) for piece in form.pieces)
        values = [
            (sums, *((piece.norm, piece.modulations[at]) for piece in form.pieces))
            for at in range(len(form.dtypes))
        ]
        return [sums, *values] if form.residual_dtype else values

    def beyond_the_kernel(self, form: AdaLN[Variable]) -> Iterator[Variable]:
        yield from tensors_of(form, Role.OTHER)  # a norm's eps
        for piece in form.pieces:
            residual = piece.residual
            if piece.source or (residual and not (residual.is_plain and form.residual_dtype)):
                yield from tensors_of(piece)

    def reads(self, form: AdaLN[Variable]) -> Iterator[Variable]:
        yield from _bases_for_the_sum(form)
        for piece in form.pieces:
            yield from [piece.x] if not piece.residual or _reads_x(piece.residual) else ()
            scales = tuple(each.scale for each in piece.modulations)
            shifts = tuple(each.shift for each in piece.modulations if each.shift)
            yield from tensors_of((piece.norm, piece.residual, scales), Role.TERM, Role.OTHER)
            yield from tensors_of(shifts, Role.OTHER)  # the masks
            yield from tensors_of(tuple(each for each in shifts if each.tanh))
            yield from tensors_of(piece.source)

    def saved_results(self, form: AdaLN[Variable], results: Sequence[Tensor]) -> Sequence[Tensor]:
        return results[:1] if form.residual_dtype and not _bases_for_the_sum(form) else ()

    def pieces(
        self,
        form: AdaLN[Variable],
        saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
        ask: Requests,
    ) -> Iterator[RowsBackward[Any]]:
        tokens = [piece.x.shape[-2] for piece in form.pieces]
        wholes = incoming if form.residual_dtype else (None, *incoming)
        parts = [_split(x, tokens) for x in wholes]
        bases: Any = _bases_for_the_sum(form)
        totals: Any = saved[0].split(tokens, -2) if saved else [piece.x for piece in form.pieces]
        if bases:
            totals = [base.tensor.expand(x.shape) for base, x in zip(bases, totals, strict=True)]
        for piece, total, passed, *gradients in zip(form.pieces, totals, *parts, strict=True):
            if any(each is not None for each in (passed, *gradients)):
                backward = _backward(piece, total, passed, gradients, ask)
                yield replace(backward, adds_branch=bool(bases and backward.norm))


def _split(x: Tensor | None, tokens: list[int]) -> Sequence[Tensor | None]:
    return [x] * len(tokens) if x is None or len(tokens) == 1 else x.split(tokens, -2)


def _backward(
    piece: Rows[Variable], total: Any, passed: Any, gradients: Sequence[Any], ask: Requests
) -> RowsBackward[Any]:
    x, shape, residual = piece.x, piece.x.shape, piece.residual
    outer, scales = piece.norm, [each.scale for each in piece.modulations]
    if len(scales) == 1:
        outer, scales[0] = ask.folded(outer, scales[0])
    modulations = tuple(
        ModulationBackward(
            gradient, scale, *(ask.of_coefficient(shape, x) for x in (scale, each.shift))
        )
        for each, scale, gradient in zip(piece.modulations, scales, gradients, strict=True)
        if gradient is not None
    )
    total, norm = (total, ask.of_norm(shape, outer)) if modulations else (None, None)
    if residual is None or not (residual.gates or residual.norm):
        addends = (x, residual.base) if residual else (x,)
        return RowsBackward(modulations, ask.of_tensors(shape, *addends), total, norm, passed)
    inner, gate = residual.norm, residual.gates[0] if residual.gates else None
    if inner:
        inner, gate = ask.folded(inner, gate)
    branch = BranchBackward(
        ask.of_tensors(shape, x),
        x if _reads_x(residual) else None,
        ask.of_norm(shape, inner),
        gate,
        ask.of_coefficient(shape, gate),
    )
    return RowsBackward(
        modulations, ask.of_tensors(shape, residual.base), total, norm, passed, branch
    )


def _reads_x(residual: Residual[Variable]) -> bool:
    return residual.norm is not None or _learns_gate(residual)


def _learns_gate(residual: Residual[Variable]) -> bool:
    return any(x.needs_gradient for x in tensors_of(residual.gates))


def _bases_for_the_sum(form: AdaLN[Variable]) -> list[Variable]:
    """Those to save in place of the sum, if each branch is read for its gate's gradient anyway.

    That moves as many bytes, and the site before has usually saved the base already.
    """
    bases = [
        residual.base
        for piece in form.pieces
        if form.residual_dtype and (residual := piece.residual) and _learns_gate(residual)
        if residual.base.dtype.itemsize <= form.residual_dtype.itemsize
        if same_sizes(residual.base.shape, piece.x.shape)
    ]
    return bases if form.may_save_bases and len(bases) == len(form.pieces) else []


functional = AdaLNBackwardFamily().define_op(in_place=False)
AdaLNFormula().register()
