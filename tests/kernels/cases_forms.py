"""Forms that the compiler can emit and `fx_fusion.ops` cannot express."""

import math
from functools import partial

import torch
from cases_norm_rope import EPS, non_finite
from float64_formulas import blended, cat, exact, normalised, rotated
from torch import bfloat16, float16, float32, float64

from fx_fusion._forms import codec
from fx_fusion._forms.common import Choice, Coefficient, Norm
from fx_fusion._fusions.adaln.form import AdaLN, Addend, Modulation, Residual, Rows
from fx_fusion._fusions.norm_rope.form import Heads, Joined, NormRope, Rotation


def value_of(coefficient, absent):
    if coefficient is None:
        return absent
    total = exact(coefficient.constant)
    for term in coefficient.terms:
        if isinstance(term, Choice):
            term = torch.where(term.mask, term.chosen.double(), term.otherwise.double())
        total = total + term
    return total.tanh() if coefficient.tanh else total


def read(x, source):
    if source is None:
        return exact(x)
    scales = [value_of(scale, 1) for scale in source.scales]
    x = blended(x, source.blend) if source.blend else exact(x)
    return math.prod(scales, start=x) + value_of(source.bias, 0)


def normed(x, norm):
    if norm is None:
        return x
    x = normalised(x, norm.kind, norm.eps, (-2, -1) if norm.across_heads else (-1,))
    return x * norm.gain * value_of(norm.weight, 1) + value_of(norm.bias, 0)


def _rotation(x, rotation):
    if rotation is None:
        return x
    tables = (table.expand(*table.shape[:-1], 2) for table in (rotation.cos, rotation.sin))
    cos, sin = ((table if rotation.interleaved else table.mT).flatten(-2) for table in tables)
    return rotated(x, cos, sin, rotation.interleaved, rotation.signs)


def heads_of(piece):
    x = read(piece.x, piece.source)
    if piece.rotate_first:
        return normed(_rotation(x, piece.rotation), piece.norm)
    return _rotation(normed(x, piece.norm), piece.rotation)


def sum_of(piece):
    total, residual = read(piece.x, piece.source), piece.residual
    if residual is None:
        return total
    addends = Addend(normed(total, residual.norm), residual.gates), *residual.earlier
    total = exact(residual.base)
    for addend in addends:
        gates = [value_of(gate, 1) for gate in addend.gates]
        total = total + math.prod(gates, start=exact(1.0) * read(addend.branch, addend.source))
    return total if residual.limit is None else total.clamp(-residual.limit, residual.limit)


def run_norm_rope(space, form, in_place):
    wanted = [cat([heads_of(piece) for piece in result.pieces], 1) for result in form.results]
    inputs, operands, text = codec.arguments(form)
    space.remember()
    if in_place:
        torch.ops.fx_fusion.norm_rope_(inputs, operands, text)
        results = [torch.cat([piece.x for piece in each.pieces], 1) for each in form.results]
    else:
        results = torch.ops.fx_fusion.norm_rope(inputs, operands, text)
        for got, result in zip(results, form.results, strict=True):
            assert (got.transpose(1, 2) if result.heads_first else got).is_contiguous()
    for got, want, result in zip(results, wanted, form.results, strict=True):
        space.assert_result(got, want, result.dtype)
    space.assert_untouched(but=inputs * in_place)


def run_adaln(space, form, in_place):
    """Returns the modulated results, which must all be stored, and the codes and scales."""
    sums = [sum_of(piece) for piece in form.pieces]
    inputs, operands, text = codec.arguments(form)
    space.remember()
    if in_place:
        rest = torch.ops.fx_fusion.adaln_(inputs, operands, text)
        results = [torch.cat(inputs, -2), *rest]
    else:
        results = torch.ops.fx_fusion.adaln(inputs, operands, text)
    if form.residual_dtype:
        space.assert_result(results[0], cat(sums, -2), form.residual_dtype)
        sums = [exact(part) for part in results.pop(0).split([x.shape[-2] for x in inputs], -2)]
    assert len(results) + bool(form.residual_dtype) == len(form.outputs)
    values, quantised = results[: len(form.dtypes)], results[len(form.dtypes) :]
    for index, (got, dtype) in enumerate(zip(values, form.dtypes, strict=True)):
        parts = []
        for total, piece in zip(sums, form.pieces, strict=True):
            modulation = piece.modulations[index]
            scale, shift = value_of(modulation.scale, 1), value_of(modulation.shift, 0)
            parts.append(normed(total, piece.norm) * scale + shift)
        space.assert_result(got, cat(parts, -2), dtype)
    space.assert_untouched(but=inputs * in_place)
    return values, quantised


def run(build, in_place, space):
    def new(*shape, dtype=bfloat16, lay="dense"):
        return space.random(shape, dtype, lay)

    form = build(new)
    (run_adaln if isinstance(form, AdaLN) else run_norm_rope)(space, form, in_place)


CASES = {}


def case(build=None, *, in_place=False):
    if build is None:
        return partial(case, in_place=in_place)
    CASES[build.__name__] = partial(run, build, in_place)
    return build


def of(*terms, **options):
    return Coefficient(terms, **options)


def single(*heads, dtype=bfloat16, **options):
    return NormRope((Joined((Heads(*heads, **options),), dtype),))


def turn(new, tokens, pairs, interleaved, entries=2, **options):
    cos, sin = (new(tokens, 1, pairs, entries, dtype=float32) for _ in range(2))
    return Rotation(cos, sin, interleaved, **options)


@case
def layer_norm_of_heads(new):
    norm = Norm("layer", EPS, of(new(72)), of(new(3, 72, dtype=float32)))
    return single(new(2, 5, 3, 72), norm, turn(new, 5, 36, True))


@case(in_place=True)
def layer_norm_across_heads(new):
    norm = Norm("layer", EPS, of(new(11, 120)), of(new(11, 120)), across_heads=True)
    return single(new(2, 2, 11, 120, lay="ringed"), norm, turn(new, 2, 60, False))


@case
def l2_norm_with_gain(new):
    x = new(2, 5, 3, 40)
    x[0, 3] *= 1e-4  # shorter than eps
    non_finite(x)
    return single(x, Norm("l2", EPS, gain=40**0.5), turn(new, 5, 20, True, entries=1))


@case
def l2_norm_across_heads(new):
    return single(new(1, 3, 5, 24), Norm("l2", 1e-12, across_heads=True), dtype=float32)


@case
def one_plus_weight_and_tensor_eps(new):
    eps = new(dtype=float64).fill_(0.3)
    return single(new(2, 3, 2, 64), Norm("rms", eps, of(new(64), constant=1.0)))


@case
def weight_chosen_by_token(new):
    weight = of(Choice(new(2, 7, 1, 1, dtype=torch.bool), new(64), new(64, dtype=float32)))
    return single(new(2, 7, 3, 64), Norm("rms", EPS, weight), turn(new, 7, 32, True))


@case
def rotate_first(new):
    norm = Norm("rms", EPS, of(new(96)))
    return single(new(2, 3, 3, 96), norm, turn(new, 3, 48, False), rotate_first=True)


@case(in_place=True)
def rotate_part_first_then_layer_norm(new):
    norm = Norm("layer", EPS, across_heads=True)
    return single(new(2, 3, 3, 40), norm, turn(new, 3, 8, True), rotate_first=True)


@case
def each_sign_flipped(new):
    flips = [(-1, 1, 1, 1), (1, 1, -1, 1), (1, 1, 1, -1)]
    pieces = tuple(
        Heads(new(1, 2, 2, 16), None, turn(new, 2, 8, index != 1, signs=signs))
        for index, signs in enumerate(flips)
    )
    return NormRope((Joined(pieces, float32),))


@case
def matrix_table(new):
    entries = new(5, 1, 32, 4, dtype=float32)
    rotation = Rotation(entries[..., ::3], entries[..., 1:3], True, (1, 1, 1, 1))
    return single(new(2, 5, 3, 64), None, rotation)


@case
def even_and_odd_table_entries(new):
    cos, sin = (new(1, 5, 1, 32, 2, dtype=float32) for _ in range(2))
    return single(new(2, 5, 3, 64), None, Rotation(cos[..., :1], sin[..., 1:], True))


@case
def tables_of_unlike_shapes(new):
    rotation = Rotation(new(16, 1, dtype=float16), new(2, 5, 3, 16, 2, dtype=float64), False)
    return single(new(2, 5, 3, 32), None, rotation)


@case
def one_pair(new):
    return single(new(2, 5, 3, 8), None, turn(new, 5, 1, True))


@case
def broadcast_input_and_weight(new):
    x = new(1, 4, 1, 64).expand(2, 4, 3, 64)
    return single(x, Norm("rms", EPS, of(new(3, 1))), turn(new, 4, 32, False))


@case(in_place=True)
def query_interleaved_with_a_gate(new):
    return single(new(2, 3, 4, 128)[..., :64], Norm("rms", EPS), turn(new, 3, 8, False))


@case
def one_stream_only_copied(new):
    image = Heads(new(2, 5, 3, 64), Norm("rms", EPS), turn(new, 5, 32, True))
    return NormRope((Joined((Heads(new(2, 2, 3, 64, dtype=float32)), image), float16, True),))


def _unlike_results(new):
    across = Norm("rms", EPS, across_heads=True)
    pieces = [
        Heads(new(2, 3, 9, 128), across, turn(new, 3, 64, False)),
        Heads(new(1, 7, 5, 6, dtype=float16), Norm("layer", EPS), turn(new, 7, 3, True)),
        Heads(new(3, 1, 2, 520, dtype=float32), Norm("rms", EPS)),
        Heads(new(1, 5, 3, 8), across),
        Heads(new(1, 2, 5, 64), across),
    ]
    return NormRope(tuple(Joined((piece,), piece.x.dtype) for piece in pieces))


CASES["unlike_widths_in_one_launch"] = partial(run, _unlike_results, False)
CASES["unlike_widths_in_one_launch_in_place"] = partial(run, _unlike_results, True)


def modulation(new, *shape):
    return Modulation(of(new(*shape), constant=1.0), of(new(*shape)))


def _two_streams(new, text_tokens=2):
    pieces = tuple(
        Rows(
            new(2, tokens, 264, lay="ringed"),
            Norm("layer", EPS),
            (modulation(new, 2, 1, 264),),
            Residual(new(2, tokens, 264), (of(new(2, 1, 264)),)),
        )
        for tokens in (text_tokens, 5)
    )
    return AdaLN(pieces, (bfloat16,), bfloat16)


CASES["rows_joined"] = partial(run, _two_streams, False)
CASES["rows_joined_in_place"] = partial(run, _two_streams, True)
CASES["rows_joined_with_no_text"] = partial(run, partial(_two_streams, text_tokens=0), False)


@case
def rows_of_unlike_dtypes_joined(new):
    pieces = tuple(
        Rows(new(3, 200, dtype=dtype), Norm(kind, EPS), (modulation(new, 200),))
        for dtype, kind in ((float32, "layer"), (float16, "rms"))
    )
    return AdaLN(pieces, (bfloat16,))


@case
def two_gates_and_a_limit(new):
    gates = of(new(2, 1, 48), new(48), constant=0.5, tanh=True), of(new(2, 5, 1, dtype=float32))
    inner = Norm("layer", EPS, of(new(48)), of(new(48)), gain=2.0)
    residual = Residual(new(1, 5, 48), gates, inner, limit=1.5)
    piece = Rows(new(2, 5, 48), Norm("l2", EPS, gain=7.0), (Modulation(of(new(48))),), residual)
    return AdaLN((piece,), (float16,), float32)


@case(in_place=True)
def sum_that_is_not_stored(new):
    residual = Residual(new(2, 3, 72), (of(new(2, 1, 72)),))
    piece = Rows(new(2, 3, 72), Norm("rms", EPS), (modulation(new, 2, 1, 72),), residual)
    return AdaLN((piece,), (bfloat16,))


@case(in_place=True)
def earlier_sums_added_again(new):
    gate = of(new(2, 1, 1560), new(1560, dtype=float32))
    earlier = Addend(new(2, 3, 1560), (gate,)), Addend(new(3, 1560, dtype=float16, lay="stepped"))
    residual = Residual(new(2, 3, 1560), (of(new(2, 1, 1560)),), earlier=earlier)
    piece = Rows(new(2, 3, 1560), Norm("layer", EPS), (modulation(new, 2, 1, 1560),), residual)
    return AdaLN((piece,), (bfloat16,), bfloat16)


@case
def modulation_chosen_by_token(new):
    mask = new(2, 7, 1, dtype=torch.bool, lay="stepped")
    scale, shift, gate = (Choice(mask, new(2, 1, 72), new(2, 1, 72)) for _ in range(3))
    modulations = (Modulation(of(scale, new(72), constant=1.0), of(shift)),)
    piece = Rows(
        new(2, 7, 72), Norm("layer", EPS), modulations, Residual(new(2, 7, 72), (of(gate),))
    )
    return AdaLN((piece,), (bfloat16,), bfloat16)


@case
def one_tensor_eps_in_two_wide_norms(new):
    norm = Norm("layer", new(dtype=float32).fill_(0.3))
    residual = Residual(new(3, 2048), norm=norm)
    return AdaLN((Rows(new(3, 2048), norm, (Modulation(),), residual),), (bfloat16,), bfloat16)


@case
def three_modulations_of_three_dtypes(new):
    modulations = (modulation(new, 2, 3, 24), Modulation(), modulation(new, 24))
    piece = Rows(new(2, 3, 24), Norm("rms", EPS), modulations)
    return AdaLN((piece,), (float32, float16, bfloat16))
