"""`fx_fusion::adaln`: a residual sum, its norm and the norm's modulations, in one launch."""

import functools

import torch
from torch import Tensor

from fx_fusion._ends import quantiser, sinks
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.sink import Sink
from fx_fusion._fusions.adaln.form import AdaLN, Addend, Residual, Rows
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import ABSENT, Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling, Work, tile, vector_for_group, widest_vector

_CHUNKS = (2, 3, 4, 5)  # the 16-byte loads of x that a thread may keep in flight
_CHUNKS_FOR_CODES = (6, 5, 4, 3)  # with fewer bytes a column, a thread's fixed cost counts more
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
        count = len(form.sinks)
        require(count in (0, len(form.dtypes)), "sinks", "none, or one for each dtype", count)
        for dtype in _dtypes(form):
            checks.check_dtype("dtype", dtype, ACTIVATION_DTYPES)
        for sink in form.sinks:
            sinks.check(sink, _shape(form), [first.shape[-1]])

    def check_in_place(self, form: AdaLN[Strided]) -> None:
        kind, name = form.outputs[0].kind, form.pieces[0].x.name
        expected = "a residual sum or an unquantised result to write over it"
        require(kind in ("sum", "value"), name, expected, "only codes and scales")

    def results(self, form: AdaLN[Strided]) -> list[tuple[Result, list[Strided]]]:
        sources, shape = [piece.x for piece in form.pieces], _shape(form)
        return [sinks.result(each, form.sinks, shape, sources) for each in form.outputs]

    def reference(self, form: AdaLN[Tensor]) -> list[list[Tensor]]:
        by_piece = [_reference(piece, form.residual_dtype) for piece in form.pieces]
        values = [torch.cat(pieces, -2) for pieces in zip(*by_piece, strict=True)]
        results = [values.pop(0)] if form.residual_dtype else []
        results += quantiser.drain(values, form.values)
        tokens = [piece.x.shape[-2] for piece in form.pieces]
        return [list(each.split(tokens, -2)) if each.dim() > 1 else [each] for each in results]

    def add_tasks(
        self, program: Program, form: AdaLN[Strided], outputs: list[list[Strided]]
    ) -> None:
        tilings = tile([_work(piece, [*filter(None, form.sinks)]) for piece in form.pieces])
        start = 0
        for index, (piece, tiling) in enumerate(zip(form.pieces, tilings, strict=True)):
            targets = [parts[index % len(parts)] for parts in outputs]  # a flat one is whole
            stored = targets.pop(0) if form.residual_dtype else None
            tokens = piece.x.shape[-2]
            values = [(dtype, sinks.of_tokens(sink, start, tokens)) for dtype, sink in form.values]
            spelled = sinks.spell(program, values, targets, _shape(form), start)
            start += tokens
            modulations = [
                template("Modulation", sink, *map(program.coefficient, (each.scale, each.shift)))
                for each, sink in zip(piece.modulations, spelled, strict=True)
            ]
            residual = _residual_type(program, piece.residual, stored, tiling)
            x, norm = program.activation(piece.x, piece.source), program.norm(piece.norm, tiling)
            task = template("AdaLN", program.tile(tiling), x, residual, norm, *modulations)
            program.add_task(task, tiling)


def _dtypes(form: AdaLN[Strided]) -> tuple[torch.dtype, ...]:
    return (form.residual_dtype, *form.dtypes) if form.residual_dtype else form.dtypes


def _shape(form: AdaLN[Strided]) -> tuple[int, ...]:
    *outer, _, width = form.pieces[0].x.shape
    return (*outer, sum(piece.x.shape[-2] for piece in form.pieces), width)


def _check_piece(piece: Rows[Strided]) -> None:
    x, residual = piece.x, piece.residual
    checks.check_input(x, piece.source, x.shape)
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
        for addend in (Addend(x, residual.gates, piece.source), *residual.earlier):
            checks.check_input(addend.branch, addend.source, x.shape)
            for gate in addend.gates:
                checks.check_coefficient(gate, x.shape)


def reference_sum(piece: Rows[Tensor]) -> Tensor:
    """What the norm reads, before any rounding."""
    x = reference.read(piece.x, piece.source)
    if residual := piece.residual:
        last = Addend(reference.normalise(x, residual.norm), residual.gates)
        x = residual.base.float()
        for addend in (*residual.earlier, last):
            branch = reference.read(addend.branch, addend.source)
            x = functools.reduce(reference.affine, addend.gates, branch) + x
        if residual.limit is not None:
            x = x.clamp(-residual.limit, residual.limit)
    return x


def _reference(piece: Rows[Tensor], residual_dtype: torch.dtype | None) -> list[Tensor]:
    x, stored = reference_sum(piece), []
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
        branch = program.activation(addend.branch, addend.source)
        base = template("EarlierSum", base, branch, *gates)
    norm, limit = program.norm(residual.norm, tiling), program.scalar(residual.limit)
    gates = map(program.coefficient, residual.gates)
    return template("Residual", base, program.activation(stored), norm, limit, *gates)


def _work(piece: Rows[Strided], given: list[Sink[Strided]]) -> Work:
    *rows, width = piece.x.shape
    sizes = (1,) * (3 - len(rows)) + tuple(rows)
    group = max((sink.group or 0 for sink in given), default=0)
    vector = vector_for_group(widest_vector(piece.x.dtype.itemsize, width), group)
    has_codes = any(sink.codes for sink in given)
    counts = _CHUNKS_FOR_CODES if has_codes and piece.residual is None else _CHUNKS
    choices = [Work(sizes, width, vector, n, 1, streams=True, group=group) for n in counts]
    fitting = [work for work in choices if work.wanted_lanes <= _MOST_LANES]
    return min(fitting, key=lambda work: tile([work])[0].idle_slots, default=choices[2])


functional, in_place = AdaLNFamily().define()
