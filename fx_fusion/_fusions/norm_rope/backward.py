"""`fx_fusion::norm_rope_backward`, and the gradient of `norm_rope` that calls it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fx_fusion._autograd.family import BackwardFamily, Speller, Values, runs_in, through_norm
from fx_fusion._autograd.formula import Formula
from fx_fusion._autograd.requests import Requests, Variable
from fx_fusion._forms.form import Role, tensors_of
from fx_fusion._fusions.norm_rope import op as forward
from fx_fusion._fusions.norm_rope.form import (
    Heads,
    HeadsBackward,
    NormRope,
    NormRopeBackward,
    Rotation,
)
from fx_fusion._fusions.norm_rope.rotation import rotate, rotation_type
from fx_fusion._library.checks import require
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import ANY_BEFORE_BLACKWELL, Work, tile

_LOADS = 4  # the 16-byte loads that a thread keeps in flight, of the gradient and x together


class NormRopeBackwardFamily(BackwardFamily[NormRopeBackward[Strided]]):
    name = "norm_rope_backward"
    form_type = NormRopeBackward

    def check_piece(self, piece: HeadsBackward[Strided]) -> None:
        require(
            bool(piece.x) == bool(piece.norm), "x", "a tensor for a norm, and only then", piece.x
        )
        norm = piece.norm.norm if piece.norm else None
        forward.check_piece(Heads(piece.gradient, norm, piece.rotation))

    def reference_of(self, piece: HeadsBackward[Tensor]) -> Values:
        values: Values = {}
        before, after = (piece.rotation, None) if piece.rotate_first else (None, piece.rotation)
        gradient = rotate(piece.gradient.float(), _transposed(after))
        if piece.norm and piece.x is not None:
            x = rotate(piece.x.float(), before)
            gradient = through_norm(gradient, x, piece.norm, values)
        return values | {piece.x_gradient: rotate(gradient, _transposed(before))}

    def add_tasks(
        self, program: Program, form: NormRopeBackward[Strided], outputs: list[list[Strided]]
    ) -> None:
        tilings = tile([_work(piece, form.run) for piece in form.pieces])
        for piece, tiling in zip(form.pieces, tilings, strict=True):
            spell = Speller(program, tiling, [whole for (whole,) in outputs])
            run = spell.run(piece.gradient.shape[1], form.run)
            tensors = map(program.activation, (piece.gradient, piece.x))
            rotation = (
                rotation_type(program, piece.rotation, spell.tile)
                if piece.rotation
                else "NoRotation"
            )
            steps = spell.gradient(piece.x_gradient), spell.norm(piece.norm), rotation
            task = template(
                "NormRopeBackward", spell.tile, run, *tensors, *steps, piece.rotate_first
            )
            program.add_task(task, tiling)


def _transposed(rotation: Rotation[Tensor] | None) -> Rotation[Tensor] | None:
    if rotation is None:
        return None
    first, upper, lower, last = rotation.signs
    return replace(rotation, sin=rotation.sin.flip(-1), signs=(first, lower, upper, last))


def _work(piece: HeadsBackward[Strided], run: int) -> Work:
    batch, tokens, heads, width = piece.gradient.shape
    rotation, across = piece.rotation, bool(piece.norm and piece.norm.norm.across_heads)
    loads = _LOADS // 2 if piece.norm or forward.has_head_tables(rotation) else _LOADS
    vector = forward.vector_for(piece.x or piece.gradient, rotation)
    shape = (batch, runs_in(tokens, run), heads, width)
    work = forward.work_on_heads(shape, rotation, across, vector, loads)
    return replace(work, streams=run > 1, resident=ANY_BEFORE_BLACKWELL if across else None)


class NormRopeFormula(Formula[NormRope[Variable]]):
    name = forward.NormRopeFamily.name

    def inputs_of_results(self, form: NormRope[Variable]) -> list[Any]:
        return list(form.results)

    def beyond_the_kernel(self, form: NormRope[Variable]) -> Iterator[Variable]:
        yield from tensors_of(form, Role.TABLE, Role.OTHER)  # the other one is a norm's eps
        for result in form.results:
            yield from tensors_of(tuple(piece for piece in result.pieces if piece.source))

    def reads(self, form: NormRope[Variable]) -> Iterable[Variable]:
        yield from (piece.x for result in form.results for piece in result.pieces if piece.norm)
        yield from tensors_of(form, Role.TERM, Role.TABLE, Role.OTHER)

    def pieces(
        self,
        form: NormRope[Variable],
        saved: Sequence[Tensor],
        incoming: Sequence[Tensor | None],
        ask: Requests,
    ) -> Iterator[HeadsBackward[Any]]:
        for result, whole in zip(form.results, incoming, strict=True):
            parts = () if whole is None else whole.split([p.x.shape[1] for p in result.pieces], 1)
            for piece, gradient in zip(result.pieces, parts, strict=False):
                x, shape = piece.x, piece.x.shape
                steps = ask.of_norm(shape, piece.norm), piece.rotation, piece.rotate_first
                yield HeadsBackward(gradient, ask.of_tensors(shape, x), piece.norm and x, *steps)


functional = NormRopeBackwardFamily().define_op(in_place=False)
NormRopeFormula().register()
