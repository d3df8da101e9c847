"""Sources, activations and sinks.

A value must be right against float64, and its codes and scales must be eager's bit for bit.
"""

from dataclasses import replace
from functools import partial

import cases_forms
import eager_quantisers as eager
import torch
from cases_forms import modulation, of, read, turn
from cases_norm_rope import EPS, in_turn, near
from float64_formulas import activated, cat
from torch import bfloat16, float16, float32, int8, int32
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

from fx_fusion import ops
from fx_fusion._forms import codec
from fx_fusion._forms.common import Norm, Source
from fx_fusion._fusions.activation.form import Activation, Columns
from fx_fusion._fusions.adaln.form import AdaLN, Addend, Modulation, Residual, Rows

CASES = {}


def maker(space):
    return lambda *shape, dtype=bfloat16, lay="dense": space.random(shape, dtype, lay)


def case(run, **options):
    def register(build):
        CASES[build.__name__] = lambda space: run(space, *build(maker(space)), **options)
        return build

    return register


def assert_quantised(space, results, value, formula):
    for got, want in zip(results, formula(value.cpu()), strict=True):
        assert got.is_contiguous()
        space.assert_bits(got, want)


def run_activation(space, pieces, quantiser, dtype=bfloat16):
    """The value is stored too, unless it is known without that."""
    wanted = []
    for piece in pieces:
        value = activated(read(piece.x, piece.source), piece.function, dtype)
        if piece.other is not None:
            value = value * read(piece.other, piece.other_source)
        wanted.append(value)
    keep = any(
        each.function != "identity" or each.other is not None or each.source for each in pieces
    )
    sink = quantiser and replace(quantiser.sink, keep=keep)
    space.remember()
    results = torch.ops.fx_fusion.activation(
        *codec.arguments(Activation(tuple(pieces), dtype, sink))
    )
    if keep or sink is None:
        value = results.pop(0)
        space.assert_result(value, cat(wanted, -1), dtype)
    else:
        value = torch.cat([piece.x.to(dtype) for piece in pieces], -1)
    assert_quantised(space, results, value, quantiser.formula if quantiser else lambda x: ())
    space.assert_untouched()


def run_adaln(space, form, *quantisers, in_place=False):
    sinks = tuple(each and replace(each.sink, keep=True) for each in quantisers)
    form = replace(form, sinks=sinks)
    values, results = cases_forms.run_adaln(space, form, in_place)
    outputs = form.outputs[-len(results) :]
    for index, (value, quantiser) in enumerate(zip(values, quantisers, strict=True)):
        own = [got for got, output in zip(results, outputs, strict=True) if output.value == index]
        assert_quantised(space, own, value, quantiser.formula if quantiser else lambda x: ())


def awkward_rows(x, finite=False):
    """`x` is `[2, 5, channels]`."""
    x[0, 0], x[0, 1], x[0, 2], x[0, 3] = 0, x[0, 1] * 1e-38, x[0, 2] * 1e-17, x[0, 3] * 1e4
    x[1, 0, 0], x[1, 0, -1] = -0.0, torch.finfo(x.dtype).max
    if not finite:
        x[1, 1, -1], x[1, 2, 0], x[1, 3, x.shape[-1] // 2] = torch.nan, torch.inf, -torch.inf
    return x


def plain(quantiser, width=264, dtype=bfloat16, finite=False):
    def run(space):
        x = awkward_rows(space.random((2, 5, width), dtype, "ringed"), finite)
        run_activation(space, [Columns(x)], quantiser, dtype)

    return run


def function(name, width, dtype, quantiser):
    def run(space):
        x = space.random((2, 5, width), dtype).mul_(3)
        if quantiser is None:
            awkward_rows(x)[1, 0, -1] = 60000
        run_activation(space, [Columns(x, name)], quantiser, dtype)

    return run


def laid_out(name, lay):
    def run(space):
        new = maker(space)
        x, other = (new(2, 3, 72, lay=lay if name == each else "dense") for each in ("x", "other"))
        run_activation(space, [Columns(x, "silu", other)], eager.fp8())

    return run


def given(*shape, lay="dense", **options):
    def run(space):
        x = awkward_rows(space.random((2, 5, 72), bfloat16))
        scale = space.random(shape, float32, lay).mul_(0.01)
        run_activation(space, [Columns(x)], eager.static(scale, **options))

    return run


def bounds_in_tensors(space):
    x = awkward_rows(space.random((2, 5, 72), bfloat16))
    low, high = (space.random((), torch.float64).fill_(bound) for bound in (-20.5, 1000))
    run_activation(space, [Columns(x)], eager.between_tensors(low, high))


def empty(*rows):
    return lambda space: run_activation(space, [Columns(maker(space)(*rows, 264))], eager.fp8())


def through_ops(space, dtype, group=None, **options):
    x, gate = space.random((2, 3, 2, 256), bfloat16).unbind(2)
    x[0, 0] = 0
    results = ops.quantise(x, dtype, gate=gate, group=group, **options)
    piece = Columns(x, options.get("activation", "identity"), gate)
    (value,) = torch.ops.fx_fusion.activation(*codec.arguments(Activation((piece,), bfloat16)))
    assert_quantised(space, results, value, eager.of_ops(dtype, group))


def static_through_ops(space):
    x, scale = space.random((7, 72), float16), space.random((), float32).fill_(0.003)
    codes, same = ops.quantise(x, scale=scale)
    assert same is scale
    assert_quantised(space, [codes], x, eager.static(scale).formula)


def adaln_through_ops(space):
    x, residual, (scale, shift) = (maker(space)(2, *rows, 1536) for rows in ((3,), (3,), (2, 1)))
    options = {"residual": residual, "second": (shift, None)}
    total, first, second = ops.adaln(x, scale, shift, **options)
    written, *results = ops.adaln_(x, scale, shift, quantise=e4m3, **options)
    space.assert_bits(written, total)
    assert_quantised(space, results[:2], first, eager.of_ops(e4m3))
    assert_quantised(space, results[2:], second, eager.of_ops(e4m3))


CASES |= {
    # Quantisers, on rows of zeros, of tiny and huge values, and of NaN and infinity
    "fp8": plain(eager.fp8(), 3072),
    "fp8_of_fp16": plain(eager.fp8(float16), dtype=float16),
    "e5m2_of_fp32": plain(eager.fp8(float32, e5m2), 1100, float32),
    "int8": plain(eager.symmetric_int8(), finite=True),
    "bounded_inverse": plain(eager.bounded_inverse()),
    "all_in_bfloat16": plain(eager.all_in_bfloat16(), finite=True),
    "product_then_sum": plain(eager.product_then_sum()),
    "maxima": plain(eager.maxima(), 2056),
    "three_groups": plain(eager.fp8(group=128), 384),
    "groups_of_a_wide_row": plain(eager.fp8(group=128), 128 * 19),
    "groups_of_8": plain(eager.all_in_bfloat16(group=8), 40, finite=True),
    "groups_of_256_in_fp32": plain(eager.fp8(float32, group=256), 512, float32),
    "maxima_of_groups": plain(eager.maxima(group=32), 96),
    "static": given(),
    "static_inverse": given(1, inverse=True),
    "static_for_each_row": in_turn(given(1, 5, 1), given(2, 5, 1), given(2, 1, 1)),
    "static_for_each_channel": in_turn(given(72), given(72, lay="shifted", inverse=True)),
    "bounds_in_tensors": bounds_in_tensors,
    # Functions
    **{
        f"{name}_{str(dtype).removeprefix('torch.')}": function(name, 72, dtype, None)
        for name in ("gelu_tanh", "gelu", "silu")
        for dtype in (bfloat16, float32)
    },
    "gelu_tanh_to_fp8": function("gelu_tanh", 8960, bfloat16, eager.fp8()),
    "gelu_to_int8": function("gelu", 200, float16, eager.symmetric_int8(float16)),
    # Widths, alignment and strides
    **{f"width_{n}": plain(eager.fp8(), n) for n in (1, 2, 12, 33, 1001, 32768)},
    "misaligned_x": laid_out("x", "shifted"),
    "misaligned_other": laid_out("other", "shifted"),
    "transposed_x": laid_out("x", "transposed"),
    "odd_rows_of_other": laid_out("other", "odd_rows"),
    "empty": in_turn(empty(2, 0), empty(0, 3)),
    # The plain functions
    "ops_swiglu": partial(through_ops, dtype=e4m3, activation="silu"),
    "ops_int8_groups": partial(through_ops, dtype=int8, group=64),
    "ops_static": static_through_ops,
    "ops_adaln": adaln_through_ops,
}


def accumulator(new, *shape):
    """An int8 matmul's result, and the source that gives it its values."""
    x = new(*shape, dtype=int32)
    x.copy_((new(*shape, dtype=float32) * 2**25).int())  # more bits than a float holds
    row = new(*shape[:-1], 1, dtype=float32).mul_(2**-25)
    return x, Source((of(row), of(new(shape[-1]))), of(new(shape[-1])))


@case(run_activation)
def attention_beside_gelu(new):
    attention, hidden = new(2, 3, 3072, lay="ringed"), new(2, 3, 12288)
    attention[0, 0, 5], hidden[0, 1, -1] = 50, 50  # the maximum may be in either piece
    return [Columns(attention), Columns(hidden, "gelu_tanh")], eager.fp8()


@case(run_activation)
def attention_beside_packed_swiglu(new):
    packed = new(1, 2, 3, 18432)
    gated = Columns(packed[:, :, 1], "silu", packed[:, :, 2])
    return [Columns(new(1, 2, 6144)), gated], eager.fp8()


@case(run_activation)
def three_short_pieces_of_three_dtypes(new):
    x, other = new(2, 3, 7, 10, dtype=float32), new(2, 1, 1, 10, dtype=float16)
    pieces = [Columns(new(2, 3, 7, 6)), Columns(x, "gelu", other), Columns(new(2, 3, 7, 44))]
    return pieces, eager.static(new(60).mul_(0.01))


@case(run_activation)
def groups_of_two_pieces(new):
    return [Columns(new(5, 128)), Columns(new(5, 2176), "silu")], eager.fp8(group=128)


@case(run_activation, dtype=float16)
def a_product_that_overflows_fp16(new):
    x, other = (near(300)(new(9, 72, dtype=float16)) for _ in range(2))
    other[1:] *= 0.66
    return [Columns(x, "silu", other)], eager.fp8(float16)


@case(run_activation)
def two_int32_sources(new):
    (x, source), (other, other_source) = accumulator(new, 2, 3, 1540), accumulator(new, 2, 3, 1540)
    return [Columns(x, "gelu_tanh", other, source, other_source)], eager.symmetric_int8()


@case(run_activation)
def a_bias_stays_out_of_idle_lanes(new):
    bias = new(264).fill_(1000)
    x = new(3, 264).fill_(-1000) + new(3, 264) * 8
    return [Columns(x, source=Source((of(new(264).fill_(1)),), of(bias)))], eager.fp8()


def modulated(new, tokens, width, count=1, dtype=bfloat16):
    modulations = tuple(modulation(new, 2, 1, width) for _ in range(count))
    return Rows(new(2, tokens, width, dtype=dtype), Norm("layer", EPS), modulations)


@case(run_adaln)
def adaln_to_fp8(new):
    return AdaLN((modulated(new, 3, 3072),), (bfloat16,)), eager.fp8()


@case(run_adaln, in_place=True)
def rms_norm_in_place_beside_its_codes(new):
    piece = Rows(new(5, 200, lay="ringed"), Norm("rms", EPS, of(new(200))), (Modulation(),))
    piece.x[1] = 0
    return AdaLN((piece,), (bfloat16,)), eager.fp8()


@case(run_adaln)
def four_modulations_with_their_own_sinks(new):
    form = AdaLN((modulated(new, 3, 2304, count=4),), (bfloat16, float32, bfloat16, float16))
    return form, eager.fp8(), None, eager.fp8(group=128), eager.symmetric_int8(float16)


@case(run_adaln)
def joined_streams_with_sinks(new):
    pieces = modulated(new, 3, 384, count=2), modulated(new, 5, 384, count=2, dtype=float32)
    scale = new(2, 8, 1, dtype=float32).mul_(0.02)
    return AdaLN(pieces, (bfloat16, bfloat16)), eager.fp8(group=128), eager.static(scale)


@case(run_adaln)
def int32_branches_to_int8(new):
    (x, source), (branch, earlier) = accumulator(new, 2, 3, 520), accumulator(new, 2, 3, 520)
    addend = Addend(branch, (of(new(2, 1, 520)),), earlier)
    residual = Residual(new(2, 3, 520), (of(new(2, 1, 520)),), earlier=(addend,))
    piece = Rows(x, Norm("layer", EPS), (modulation(new, 2, 1, 520),), residual, source)
    return AdaLN((piece,), (bfloat16,), bfloat16), eager.symmetric_int8()


@case(cases_forms.run_norm_rope, in_place=False)
def int32_heads(new):
    x, _ = accumulator(new, 2, 5, 3, 64)
    row = new(2, 5, 1, 1, dtype=float32).mul_(2**-25)
    source = Source((of(row), of(new(3, 64))), of(new(3, 64)))
    norm = Norm("rms", EPS, of(new(64)))
    return (cases_forms.single(x, norm, turn(new, 5, 32, False), source=source),)


@case(cases_forms.run_norm_rope, in_place=True)
def heads_of_a_weight_only_layer(new):
    x, source = new(2, 5, 3, 64, lay="ringed"), Source((of(new(3, 64)),))
    return (cases_forms.single(x, None, turn(new, 5, 32, True), source=source),)
