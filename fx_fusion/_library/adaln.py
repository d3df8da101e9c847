"""`fx_fusion::adaln`: a residual sum, its norm and the norm's modulations, in one launch."""

import functools

import torch
from torch import Tensor

from fx_fusion._forms import ACTIVATION_DTYPES, AdaLN, Addend, Residual, Rows
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import ABSENT, Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling, Work, tile, widest_vector

_CHUNKS = (2, 3, 4, 5)  # the 16-byte loads of x that a thread may keep in flight
_MOST_LANES = 256  # a larger block waits too long at its barriers


class AdaLNFamily(Family[AdaLN[Strided]]):
    name = "adaln"
    form_type = AdaLN
    join_dim = -2
    twin_returns = True

    def check(self, form: AdaLN[Strided]) -> None:
        require(_dtypes(form), "dtypes", "at least one result", "none")
        first = form.pieces[0].x
        for piece in form.pieces:
            _check_piece(piece)
            x, count = piece.x, len(piece.modulations)
            same = (*x.shape[:-2], x.shape[-1]) == (*first.shape[:-2], first.shape[-1])
            require(same, x.name, f"{list(first.shape)} but for the tokens", list(x.shape))
            require(count == len(form.dtypes), "modulations", "one for each dtype", count)
            require(piece.residual or not form.residual_dtype, x.name, "a residual to store", None)
        for dtype in _dtypes(form):
            checks.check_dtype("dtype", dtype, ACTIVATION_DTYPES)

    def results(self, form: AdaLN[Strided]) -> list[tuple[Result, list[Strided]]]:
        sources = [piece.x for piece in form.pieces]
        *outer, _, width = sources[0].shape
        shape = (*outer, sum(x.shape[-2] for x in sources), width)
        return [(Result.dense(shape, dtype), sources) for dtype in _dtypes(form)]

    def reference(self, form: AdaLN[Tensor]) -> list[list[Tensor]]:
        by_piece = [_reference(piece, form.residual_dtype) for piece in form.pieces]
        return [list(pieces) for pieces in zip(*by_piece, strict=True)]

    def add_tasks(
        self, program: Program, form: AdaLN[Strided], outputs: list[list[Strided]]
    ) -> None:
        tilings = tile([_work(piece) for piece in form.pieces])
        for index, (piece, tiling) in enumerate(zip(form.pieces, tilings, strict=True)):
            targets = [parts[index] for parts in outputs]
            stored = targets.pop(0) if form.residual_dtype else None
            modulations = [
                template(
                    "Modulation",
                    program.activation(target),
                    program.coefficient(modulation.scale),
                    program.coefficient(modulation.shift),
                )
                for modulation, target in zip(piece.modulations, targets, strict=True)
            ]
            residual = _residual_type(program, piece.residual, stored, tiling)
            x, norm = program.activation(piece.x), program.norm(piece.norm, tiling)
            task = template("AdaLN", program.tile(tiling), x, residual, norm, *modulations)
            program.add_task(task, tiling)


def _dtypes(form: AdaLN[Strided]) -> tuple[torch.dtype, ...]:
    return (form.residual_dtype, *form.dtypes) if form.residual_dtype else form.dtypes


def _check_piece(piece: Rows[Strided]) -> None:
    x, residual = piece.x, piece.residual
    checks.check_dtype(x.name, x.dtype, ACTIVATION_DTYPES)
    require(2 <= len(x.shape) <= 4, x.name, "2 to 4 dimensions", list(x.shape))
    checks.check_width(x.name, x.shape[-1])
    for norm in (piece.norm, residual.norm if residual else None):
        require(not (norm and norm.across_heads), "norm", "one over the last dimension", norm)
        checks.check_norm(norm, x.shape)
    for modulation in piece.modulations:
        checks.check_coefficient(modulation.scale, x.shape)
        checks.check_coefficient(modulation.shift, x.shape)
    if residual is not None:
        checks.check_operand(residual.base, x.shape, ACTIVATION_DTYPES)
        for addend in (Addend(x, residual.gates), *residual.earlier):
            checks.check_operand(addend.branch, x.shape, ACTIVATION_DTYPES)
            for gate in addend.gates:
                checks.check_coefficient(gate, x.shape)


def _reference(piece: Rows[Tensor], residual_dtype: torch.dtype | None) -> list[Tensor]:
    x, stored = piece.x.float(), []
    if residual := piece.residual:
        last = Addend(reference.normalise(x, residual.norm), residual.gates)
        x = residual.base.float()
        for addend in (*residual.earlier, last):
            x = x + functools.reduce(reference.affine, addend.gates, addend.branch.float())
        if residual.limit is not None:
            x = x.clamp(-residual.limit, residual.limit)
    if residual_dtype is not None:
        x = x.to(residual_dtype).float()
        stored = [x]
    x = reference.normalise(x, piece.norm)
    return stored + [reference.affine(x, each.scale, each.shift) for each in piece.modulations]


def _residual_type(
    program: Program, residual: Residual[Strided] | None, stored: Strided | None, tiling: Tiling
) -> str:
    if residual is None:
        return ABSENT
    base = template("Base", program.activation(residual.base))
    for addend in residual.earlier:
        gates = map(program.coefficient, addend.gates)
        base = template("EarlierSum", base, program.activation(addend.branch), *gates)
    norm, limit = program.norm(residual.norm, tiling), program.scalar(residual.limit)
    gates = map(program.coefficient, residual.gates)
    return template("Residual", base, program.activation(stored), norm, limit, *gates)


def _work(piece: Rows[Strided]) -> Work:
    *rows, width = piece.x.shape
    sizes = (1,) * (3 - len(rows)) + tuple(rows)
    vector = widest_vector(piece.x.dtype.itemsize, width)
    choices = [Work(sizes, width, vector, chunks, items=1, streams=True) for chunks in _CHUNKS]
    fitting = [work for work in choices if work.wanted_lanes <= _MOST_LANES]
    return min(fitting, key=lambda work: tile([work])[0].idle_slots, default=choices[2])


functional, in_place = AdaLNFamily().define()
