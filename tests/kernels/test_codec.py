"""The string that stands for a form in an op's arguments."""

from types import SimpleNamespace

import pytest
import torch

from fx_fusion._forms import codec
from fx_fusion._forms.codec import Name
from fx_fusion._forms.form import STORED as FORMS
from fx_fusion._forms.sink import Stored

f = SimpleNamespace(**FORMS)
x, y, w, m, c, s = map(Name, "xywmcs")
BIAS, RMS = f.Coefficient((c,)), f.Norm("rms", 0.0)
FIRST, THIRD = f.Gradient(0, torch.bfloat16), f.Gradient(2, torch.float32)
SUMMED = f.Gradient(None, sums=1)

# Exported programs hold such strings. Add to these, but never change one.
STORED = {
    "x, y, w, c -> Residual(y, earlier=(Addend(w, gates=(Coefficient((c,)),)), Addend(x)))": (
        f.Residual(y, earlier=(f.Addend(branch=w, gates=(f.Coefficient((c,)),)), f.Addend(x)))
    ),
    "x, w -> NormRope((Joined((Heads(x, Norm('rms', 1e-06, Coefficient((w,)))),), bfloat16),))": (
        f.NormRope(
            (f.Joined((f.Heads(x, f.Norm("rms", 1e-6, f.Coefficient((w,)))),), torch.bfloat16),)
        )
    ),
    "x, y, w, c, s -> NormRope((Joined((Heads(x), Heads(y, norm=Norm('l2', w, across_heads=True, "
    "gain=8.0), rotation=Rotation(c, s, interleaved=False, signs=(1, 1, -1, 1)), "
    "rotate_first=True)), float16, heads_first=True),))": f.NormRope(
        (
            f.Joined(
                pieces=(
                    f.Heads(x),
                    f.Heads(
                        x=y,
                        norm=f.Norm(kind="l2", eps=w, across_heads=True, gain=8.0),
                        rotation=f.Rotation(cos=c, sin=s, interleaved=False, signs=(1, 1, -1, 1)),
                        rotate_first=True,
                    ),
                ),
                dtype=torch.float16,
                heads_first=True,
            ),
        )
    ),
    "x, y, w, m, c, s -> AdaLN((Rows(x, Norm('layer', 1e-05, weight=Coefficient((w,)), "
    "bias=Coefficient((c,))), (Modulation(scale=Coefficient((w, Choice(m, c, s)), constant=1.0), "
    "shift=Coefficient((s,))),), residual=Residual(y, gates=(Coefficient((c,), tanh=True),), "
    "norm=Norm('rms', 0.0), limit=inf)),), (bfloat16,), residual_dtype=float32)": f.AdaLN(
        pieces=(
            f.Rows(
                x=x,
                norm=f.Norm("layer", 1e-5, weight=f.Coefficient((w,)), bias=f.Coefficient((c,))),
                modulations=(
                    f.Modulation(
                        scale=f.Coefficient((w, f.Choice(mask=m, chosen=c, otherwise=s)), 1.0),
                        shift=f.Coefficient((s,)),
                    ),
                ),
                residual=f.Residual(
                    base=y,
                    gates=(f.Coefficient((c,), tanh=True),),
                    norm=f.Norm("rms", 0.0),
                    limit=float("inf"),
                ),
            ),
        ),
        dtypes=(torch.bfloat16,),
        residual_dtype=torch.float32,
    ),
    "x, y, w, c, s -> Activation((Columns(x), Columns(y, function='silu', other=w, "
    "source=Source(scales=(Coefficient((s,)),)), other_source=Source(bias=Coefficient((c,))))), "
    "bfloat16, sink=Sink(Codes(float8_e4m3fn, steps=(Operation('over', value=448.0), "
    "Operation('round', value=bfloat16)), low=-448.0, high=448.0), "
    "scales=(Scale((Operation('reciprocal'),), float32),), group=128, keep=True))": f.Activation(
        pieces=(
            f.Columns(x=x),
            f.Columns(y, "silu", w, f.Source((f.Coefficient((s,)),)), f.Source((), BIAS)),
        ),
        dtype=torch.bfloat16,
        sink=f.Sink(
            f.Codes(
                torch.float8_e4m3fn,
                (f.Operation("over", 448.0), f.Operation("round", torch.bfloat16)),
                low=-448.0,
                high=448.0,
            ),
            (f.Scale((f.Operation("reciprocal"),), torch.float32),),
            128,
            True,
        ),
    ),
    "x, y, w, c, s -> AdaLN((Rows(x, Norm('rms', 0.0), (Modulation(), Modulation()), "
    "residual=Residual(y, earlier=(Addend(w, source=Source()),)), "
    "source=Source(bias=Coefficient((c,)))),), (float16, float16), sinks=(None, Sink(Codes(int8, "
    "given=s, multiply=True, rounded_to=float16, to_integer=True, saturate=True))))": f.AdaLN(
        pieces=(
            f.Rows(
                x,
                f.Norm("rms", 0.0),
                (f.Modulation(), f.Modulation()),
                f.Residual(y, earlier=(f.Addend(w, (), f.Source()),)),
                f.Source(bias=BIAS),
            ),
        ),
        dtypes=(torch.float16, torch.float16),
        sinks=(
            None,
            f.Sink(f.Codes(torch.int8, (), s, True, torch.float16, True, None, None, True)),
        ),
    ),
    "x, c -> Heads(x, source=Source(bias=Coefficient((c,))))": (
        f.Heads(x, None, None, False, f.Source(bias=BIAS))
    ),
    "y, x, c, s -> NormRopeBackward((HeadsBackward(y, Gradient(0, bfloat16), x=x, "
    "norm=NormBackward(Norm('rms', 0.0), weight_gradient=Gradient(None, sums=1), "
    "bias_gradient=Gradient(2, float32)), rotation=Rotation(c, s, True), rotate_first=True),), "
    "run=16)": (
        f.NormRopeBackward(
            (
                f.HeadsBackward(
                    y, FIRST, x, f.NormBackward(RMS, SUMMED, THIRD), f.Rotation(c, s, True), True
                ),
            ),
            16,
        )
    ),
    "y, m, x, w, c -> AdaLNBackward((RowsBackward((ModulationBackward(y, scale=Coefficient((c,)), "
    "scale_gradient=Gradient(None, sums=1), shift_gradient=Gradient(2, float32)),), "
    "Gradient(0, bfloat16), total=x, norm=NormBackward(Norm('rms', 0.0)), passed=m, "
    "branch=BranchBackward(None, x=w, norm=NormBackward(Norm('rms', 0.0)), gate=Coefficient((c,)), "
    "gate_gradient=Gradient(2, float32))),), run=16)": f.AdaLNBackward(
        (
            f.RowsBackward(
                (f.ModulationBackward(y, BIAS, SUMMED, THIRD),),
                FIRST,
                x,
                f.NormBackward(RMS),
                m,
                f.BranchBackward(None, w, f.NormBackward(RMS), BIAS, THIRD),
            ),
        ),
        16,
    ),
    "y, x -> ActivationBackward((ColumnsBackward(y, Gradient(0, bfloat16), x, 'gelu'),), run=16)": (
        f.ActivationBackward((f.ColumnsBackward(y, FIRST, x, "gelu"),), 16)
    ),
    "x, y -> SumRuns((Runs(x), Runs(y, dtype=bfloat16)))": (
        f.SumRuns((f.Runs(x, torch.float32), f.Runs(y, torch.bfloat16)))
    ),
}


@pytest.mark.parametrize(("text", "form"), STORED.items(), ids=range(len(STORED)))
def test_a_stored_string_parses_and_round_trips(text, form):
    names, decoded = codec.decode(text)
    assert decoded == form
    assert codec.decode(codec.encode([Name(name) for name in names], form)) == (names, form)


@pytest.mark.parametrize("number", [0.1 + 0.2, 5e-324, 1e300, -1.5, float("inf"), -float("inf")])
def test_a_number_keeps_every_bit(number):
    form = f.Coefficient((w,), constant=number)
    assert codec.decode(codec.encode([w], form)) == (("w",), form)


def test_stored_values_come_before_codes_and_scales():
    scales = f.Scale((), torch.float32), f.Scale((), torch.float16)
    sinks = f.Sink(f.Codes(torch.int8), scales), f.Sink(None, scales[:1], keep=True), None
    form = f.AdaLN((), (torch.bfloat16,) * 3, torch.float32, sinks)
    assert form.outputs == [
        Stored("sum", torch.float32),
        Stored("value", torch.bfloat16, value=1),
        Stored("value", torch.bfloat16, value=2),
        Stored("codes", torch.int8, value=0),
        Stored("scale", torch.float32, value=0, scale=0),
        Stored("scale", torch.float16, value=0, scale=1),
        Stored("scale", torch.float32, value=1, scale=0),
    ]


def test_bind_puts_each_tensor_at_its_name():
    bound = codec.bind("c, s -> Rotation(s, c, interleaved=True)", ["first", "second"])
    assert bound == f.Rotation("second", "first", True)
    with pytest.raises(ValueError, match="form: expected 2 tensors"):
        codec.bind("c, s -> Rotation(s, c, interleaved=True)", ["only"])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "x -> Heads(x",
        "x -> Heads(y)",
        "x -> Heads()",
        "x -> Heads(x, colour=1)",
        "x -> Unknown(x)",
        "x -> print('evaluated')",
        "x -> Heads(x.real)",
        "x -> Norm('rms', 1 / 2)",
        "x -> x",
        "x, x -> Heads(x)",
        "x -> Heads(x, None, None, 'false /* text */')",
        "x -> Heads(x, rotate_first=1)",
        "x -> Heads(1.0)",
        "x -> Heads(x, norm=Heads(x))",
        "x -> Norm('max', 0.0)",
        "x -> Rotation(x, x, True, signs=(1.0, 1, 1, 1))",
        "x -> Coefficient([x])",
        "x -> Columns(x, 'relu')",
        "x -> Operation('times', 'x')",
        "x -> Sink(None, group=128.0)",
    ],
)
def test_anything_else_is_an_error(text):
    with pytest.raises(ValueError, match="form: expected"):
        codec.decode(text)
