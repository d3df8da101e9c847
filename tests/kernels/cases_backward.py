"""The gradients of the forward ops, against autograd on the float64 formulas."""

from functools import partial

import torch
from cases_forms import heads_of, modulation, normed, of, single, sum_of, turn, value_of
from cases_norm_rope import EPS
from float64_formulas import cat, exact
from torch import bfloat16, float16, float32, float64

from fx_fusion._forms import codec
from fx_fusion._forms.common import Choice, Norm
from fx_fusion._forms.form import Role, map_tensors, tensors_of
from fx_fusion._forms.gradient import Gradient, NormBackward, Runs, SumRuns, gradients_of
from fx_fusion._fusions.adaln.form import (
    AdaLN,
    AdaLNBackward,
    Addend,
    BranchBackward,
    Modulation,
    ModulationBackward,
    Residual,
    Rows,
    RowsBackward,
)
from fx_fusion._fusions.linear_gelu.form import ActivationBackward, ColumnsBackward
from fx_fusion._fusions.norm_rope.form import (
    Heads,
    HeadsBackward,
    Joined,
    NormRope,
    NormRopeBackward,
    Rotation,
)

ALL_BUT_TABLES = (Role.INPUT, Role.STREAM, Role.TERM)
ACTIVATIONS = (Role.INPUT, Role.STREAM)  # as with a LoRA


def is_saved(result):
    saved = result.grad_fn.saved_tensors if result.grad_fn else ()
    return any(each is not None and each.is_set_to(result) for each in saved)


def exact_results(form, got):
    if isinstance(form, NormRope):
        return [cat([heads_of(piece) for piece in each.pieces], 1).value for each in form.results]
    total, tokens = (
        cat(list(map(sum_of, form.pieces)), -2).value,
        [p.x.shape[-2] for p in form.pieces],
    )
    results = [total] if form.residual_dtype else []
    if form.residual_dtype and is_saved(got[0]):  # then the backward reads it with its rounding
        total = total + (got[0].cpu() - total).detach()
    for index in range(len(form.dtypes)):
        parts = []
        for part, piece in zip(total.split(tokens, -2), form.pieces, strict=True):
            each = piece.modulations[index]
            scale, shift = value_of(each.scale, 1), value_of(each.shift, 0)
            parts.append(normed(exact(part), piece.norm) * scale + shift)
        results.append(cat(parts, -2).value)
    return results


def check_gradients(space, form, wanted, used=None, lay="dense"):
    """`used` has the numbers of the results that the loss reads. Returns the gradients."""
    wanted = list(dict.fromkeys(wanted))
    for tensor in tensors_of(form):
        tensor.requires_grad_(any(tensor is each for each in wanted))
    op = torch.ops.fx_fusion.adaln if isinstance(form, AdaLN) else torch.ops.fx_fusion.norm_rope
    results = op(*codec.arguments(form))
    doubles = {
        x: x.detach()
        .to("cpu", float64 if x.is_floating_point() else x.dtype, copy=True)
        .requires_grad_(x.requires_grad)
        for x in tensors_of(form)
    }
    truths = exact_results(map_tensors(form, lambda x, _: doubles[x]), results)
    assert [each.requires_grad for each in results] == [each.requires_grad for each in truths]
    used = [at for at in used or range(len(results)) if results[at].requires_grad]
    # A mean of 1 shows a sum that is missing or taken twice.
    seeds = [
        results[at].new_ones(()).expand(results[at].shape)
        if lay == "broadcast"
        else space.random(results[at].shape, results[at].dtype, lay).add_(1)
        for at in used
    ]
    space.remember()
    got = torch.autograd.grad([results[at] for at in used], wanted, seeds, allow_unused=True)
    space.assert_untouched()
    leaves, seeds = [doubles[x] for x in wanted], [each.cpu().double() for each in seeds]
    want = torch.autograd.grad([truths[at] for at in used], leaves, seeds, allow_unused=True)
    assert [each is None for each in got] == [each is None for each in want]
    for tensor, gradient, truth in zip(wanted, got, want, strict=True):
        if truth is not None:
            space.assert_gradient(gradient, truth, tensor.dtype)
    return got


def maker(space):
    return lambda *shape, dtype=bfloat16, lay="dense": space.random(shape, dtype, lay).detach()


def run(build, space, *, roles=ALL_BUT_TABLES, **options):
    form = build(maker(space))
    check_gradients(
        space, form, filter(torch.is_floating_point, tensors_of(form, *roles)), **options
    )


CASES = {}


def case(name=None, **options):
    def register(build):
        CASES[name or build.__name__] = partial(run, build, **options)
        return build

    return register


@case()
@case("two_streams_without_weights", roles=ACTIVATIONS, lay="transposed")
@case("only_the_keys_are_used", used=[1], lay="broadcast")
def two_streams(new, tokens=(3, 19), heads=3):
    def joined(heads_first):
        pieces = tuple(
            Heads(new(2, n, heads, 128), Norm("rms", EPS, of(new(128))), turn(new, n, 64, True))
            for n in tokens
        )
        return Joined(pieces, bfloat16, heads_first)

    return NormRope((joined(False), joined(True)))


case("a_stream_without_tokens")(partial(two_streams, tokens=(0, 2)))


@case(lay="ringed")
def across_heads(new, heads=5, width=128, tokens=18):
    norm = Norm("rms", EPS, of(new(heads, width, dtype=float32)), across_heads=True)
    return single(
        new(1, tokens, heads, width), norm, turn(new, tokens, width // 2, True, entries=1)
    )


case("across_heads_within_a_warp")(partial(across_heads, heads=3, width=8))


@case(lay="shifted")
def layer_norm_across_heads_with_their_own_tables(new):
    norm = Norm("layer", EPS, of(new(11, 40)), of(new(11, 40)), across_heads=True)
    cos, sin = (new(2, 3, 11, 20, 1, dtype=float32) for _ in range(2))
    return single(new(2, 3, 11, 40, lay="ringed"), norm, Rotation(cos, sin, False))


@case(lay="stepped")
def part_of_a_head_rotated_before_its_norm(new):
    norm = Norm("layer", EPS, of(new(72), constant=1.0), of(new(3, 72, dtype=float32)))
    x = new(2, 17, 3, 72, dtype=float16, lay="odd_rows")
    return single(x, norm, turn(new, 17, 12, False), rotate_first=True, dtype=float16)


@case()
def rotations_alone_with_each_sign_flipped(new):
    flips = [(-1, 1, 1, 1), (1, -1, 1, 1), (1, 1, -1, 1), (1, 1, 1, -1)]
    pieces = tuple(
        Heads(new(1, 2, 5, 16), None, turn(new, 2, 8, index % 2 == 0, signs=signs))
        for index, signs in enumerate(flips)
    )
    return NormRope((Joined((*pieces, Heads(new(1, 3, 5, 16, dtype=float32))), float32),))


@case()
def l2_norm_with_gain(new):
    x = new(2, 5, 3, 40, dtype=float32)
    x[0, 3] *= 0.01  # shorter than eps
    return single(x, Norm("l2", 0.5, of(new(40)), gain=40**0.5))


@case()
def weight_chosen_by_token(new):
    weight = of(Choice(new(2, 7, 1, 1, dtype=torch.bool), new(64), new(64, dtype=float32)))
    return single(new(2, 7, 3, 64), Norm("rms", EPS, weight))


@case(roles=tuple(Role))
def tables_and_eps_are_learned(new):
    norm = Norm("rms", new(dtype=float32).fill_(0.3), of(new(32)))
    return single(new(2, 5, 3, 32), norm, turn(new, 5, 16, False))


@case()
@case("gated_with_a_lora", roles=ACTIVATIONS, lay="ringed")
@case("only_the_sum_is_used", used=[0], lay="broadcast")
@case("only_the_modulation_is_used", used=[1], lay="transposed")
def gated(new, width=520, tokens=18):
    residual = Residual(new(2, tokens, width), (of(new(2, 1, width)),))
    piece = Rows(
        new(2, tokens, width), Norm("layer", EPS), (modulation(new, 2, 1, width),), residual
    )
    return AdaLN((piece,), (bfloat16,), bfloat16)


case("gated_in_a_whole_block")(partial(gated, width=1544, tokens=17))
case("gated_in_long_runs")(partial(gated, width=4104, tokens=331))
case("gated_without_tokens")(partial(gated, tokens=0))


@case(lay="odd_rows")
@case("sandwich_with_a_lora", roles=ACTIVATIONS)
def sandwich(new, width=776):
    inner = Norm("rms", EPS, of(new(width)))
    residual = Residual(new(1, 17, width), (of(new(1, 1, width), tanh=True),), inner)
    scale = Modulation(of(new(1, 1, width), constant=1.0))
    piece = Rows(new(1, 17, width), Norm("rms", EPS, of(new(width))), (scale,), residual)
    return AdaLN((piece,), (bfloat16,), bfloat16)


@case()
def per_token_with_tables(new, width=72):
    scale, shift, gate = (
        (new(width, dtype=float32), new(2, 5, width, dtype=float32, lay="ringed")) for _ in range(3)
    )
    residual = Residual(new(2, 5, width, dtype=float32), (of(*gate),))
    modulations = (Modulation(of(*scale, constant=1.0), of(*shift)),)
    piece = Rows(new(2, 5, width), Norm("layer", EPS), modulations, residual)
    return AdaLN((piece,), (bfloat16,), float32)


@case()
def per_frame_with_three_results(new):
    modulations = (modulation(new, 2, 3, 1, 24), Modulation(), modulation(new, 2, 3, 17, 24))
    norm = Norm("layer", EPS, of(new(24, dtype=float64)), of(new(24)), gain=2.0)
    piece = Rows(new(2, 3, 17, 24, dtype=float16), norm, modulations)
    return AdaLN((piece,), (float32, float16, bfloat16))


@case()
def joined_rows_with_a_broadcast_base(new):
    pieces = tuple(
        Rows(
            new(2, n, 40), Norm("rms", EPS), (modulation(new, 2, 1, 40),), Residual(new(*base, 40))
        )
        for n, base in ((2, (2, 2)), (5, (5,)))
    )
    return AdaLN(pieces, (bfloat16,), bfloat16)


@case()
def joined_rows_with_gates(new):
    pieces = tuple(
        Rows(
            new(2, n, 40),
            Norm("rms", EPS),
            (modulation(new, 2, 1, 40),),
            Residual(new(2, n, 40, lay=lay), (of(new(2, 1, 40)),)),
        )
        for n, lay in ((2, "dense"), (5, "ringed"))
    )
    return AdaLN(pieces, (bfloat16,), bfloat16)


@case()
def chosen_by_token_and_one_gate_a_row(new):
    mask = new(7, 1, dtype=torch.bool)
    scale, shift = (Choice(mask, new(1, 9), new(1, 9)) for _ in range(2))
    modulations = (Modulation(of(scale, new(9), constant=1.0), of(shift)),)
    residual = Residual(new(7, 9), (of(new(7, 1)),))
    return AdaLN((Rows(new(7, 9), Norm("layer", EPS), modulations, residual),), (float32,), float32)


@case()
def a_sum_beyond_the_kernel(new):
    gates, earlier = (of(new(2, 1, 48)), of(new(48))), (Addend(new(2, 5, 48), (of(new(48)),)),)
    residual = Residual(new(2, 5, 48), gates, limit=1.7, earlier=earlier)
    piece = Rows(new(2, 5, 48), Norm("layer", EPS), (modulation(new, 2, 1, 48),), residual)
    return AdaLN((piece,), (bfloat16,), float32)


def rows_with_biases(new, width=520, dtype=float32):
    """Every gradient that a gated site can sum."""
    incoming, total, passed, x = (new(2, 19, width) for _ in range(4))
    scale, shift, gate = (Gradient(None, sums=number) for number in (4, 5, 6))
    scaled = ModulationBackward(incoming, of(new(2, 1, width)), scale, shift)
    branch = BranchBackward(Gradient(2, dtype, 3), x, None, of(new(2, 1, width)), gate)
    norm = NormBackward(Norm("layer", EPS))
    piece = RowsBackward((scaled,), Gradient(0, dtype, 1), total, norm, passed, branch, True)
    return torch.ops.fx_fusion.adaln_backward, AdaLNBackward((piece,), run=7)


def heads_with_a_bias(new, dtype=float32):
    incoming, x = (new(2, 19, 3, 128) for _ in range(2))
    norm = NormBackward(Norm("rms", EPS, of(new(128))), Gradient(None, sums=2))
    piece = HeadsBackward(incoming, Gradient(0, dtype, 1), x, norm, turn(new, 19, 64, True))
    return torch.ops.fx_fusion.norm_rope_backward, NormRopeBackward((piece,), run=7)


def stored_and_summed(build, space):
    op, form = build(maker(space))
    space.remember()
    results = op(*codec.arguments(form))
    space.assert_untouched()
    for each in gradients_of(form):
        if each.result is not None:
            stored = results[each.result].cpu().double()
            runs = -(-stored.shape[1] // form.run)
            want = torch.stack([stored[:, run::runs].sum(1) for run in range(runs)], 1)
            space.assert_gradient(results[each.sums], want, float32)


def through_a_gelu(function, shape, space, dtype=bfloat16, lay="dense", in_place=False):
    gradient, x = space.random(shape, dtype, lay).add_(1), space.random(shape, dtype, lay).mul_(3)
    exact = x.cpu().double().requires_grad_()
    value = torch.nn.functional.gelu(exact, approximate="none" if function == "gelu" else "tanh")
    (want,) = torch.autograd.grad(value, exact, gradient.cpu().double())
    piece = ColumnsBackward(gradient, Gradient(0, dtype, 1), x, function)
    arguments = codec.arguments(ActivationBackward((piece,), run=7))
    space.remember()
    if in_place:
        got, sums = gradient, *torch.ops.fx_fusion.activation_backward_(*arguments)
    else:
        got, sums = torch.ops.fx_fusion.activation_backward(*arguments)
    space.assert_untouched(but=[gradient] * in_place)
    space.assert_gradient(got, want, dtype)
    space.assert_gradient(sums.double().sum(-2).float(), want.sum(-2), float32)


def summed_runs(shapes, space, lay="dense"):
    dtypes = (float32, bfloat16, float16)
    xs = [space.random(shape, float32, lay).add_(1) for shape in shapes]
    space.remember()
    got = torch.ops.fx_fusion.sum_runs(*codec.arguments(SumRuns(tuple(map(Runs, xs, dtypes)))))
    space.assert_untouched()
    for total, x, dtype in zip(got, xs, dtypes, strict=False):
        space.assert_gradient(total, x.cpu().double().sum(1), dtype)


CASES |= {
    "rows_with_biases": partial(stored_and_summed, rows_with_biases),
    "heads_with_a_bias": partial(stored_and_summed, heads_with_a_bias),
    "gelu_tanh": partial(through_a_gelu, "gelu_tanh", (2, 19, 768)),
    "gelu_tanh_in_place": partial(
        through_a_gelu, "gelu_tanh", (30, 80), lay="ringed", in_place=True
    ),
    "gelu_in_float32": partial(through_a_gelu, "gelu", (3, 5, 512), dtype=float32),
    "gelu_of_an_odd_width": partial(through_a_gelu, "gelu", (9, 37), dtype=float16, lay="odd_rows"),
    "runs_of_three_lengths": partial(summed_runs, [(2, 1, 64), (1, 256, 32), (1, 531, 96)]),
    "runs_of_odd_widths": partial(summed_runs, [(3, 40, 9), (1, 2100, 1), (2, 7, 34)]),
    "runs_off_alignment": partial(summed_runs, [(2, 33, 64)], lay="odd_rows"),
    "runs_transposed": partial(summed_runs, [(2, 33, 40)], lay="transposed"),
}
