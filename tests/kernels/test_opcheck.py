"""Every op's schema, fake kernel and tracing agree with what it does."""

import eager_quantisers
import pytest
import torch
from cases_forms import modulation, of, turn
from cases_windows import link
from torch import bfloat16, float32

from fx_fusion._forms import codec
from fx_fusion._forms.common import Blend, Norm
from fx_fusion._forms.gradient import Gradient, NormBackward, Runs, SumRuns
from fx_fusion._fusions.activation.form import Activation, Columns
from fx_fusion._fusions.adaln.form import (
    AdaLN,
    AdaLNBackward,
    BranchBackward,
    ModulationBackward,
    Residual,
    Rows,
    RowsBackward,
)
from fx_fusion._fusions.attention.form import AttentionMerge
from fx_fusion._fusions.linear_gelu.form import ActivationBackward, ColumnsBackward
from fx_fusion._fusions.norm_rope.form import (
    Heads,
    HeadsBackward,
    Joined,
    NormRope,
    NormRopeBackward,
)
from fx_fusion._fusions.window.form import Border, Frames, Moments, Pixels, Window


def norm_rope(new):
    norm = Norm("rms", 1e-6, of(new(16)))
    q = tuple(Heads(new(2, n, 3, 16), norm, turn(new, n, 8, True)) for n in (4, 5))
    k = (Heads(new(2, 7, 5, 16).transpose(1, 2), norm),)
    return codec.arguments(NormRope((Joined(q, bfloat16, heads_first=True), Joined(k, bfloat16))))


def adaln(new):
    residual = Residual(new(2, 5, 24), (of(new(2, 1, 24)),))
    piece = Rows(new(2, 5, 24), Norm("layer", 1e-6), (modulation(new, 2, 1, 24),), residual)
    return codec.arguments(AdaLN((piece,), (float32,), bfloat16))


def activation(new):
    pieces = Columns(new(2, 5, 16)), Columns(new(2, 5, 32), "silu", new(2, 5, 32))
    return codec.arguments(Activation(pieces, bfloat16, eager_quantisers.fp8(group=16).sink))


def adaln_with_a_sink(new):
    pieces = tuple(
        Rows(new(2, n, 24), Norm("rms", 1e-6), (modulation(new, 24),), Residual(new(2, n, 24)))
        for n in (3, 5)
    )
    sinks = (eager_quantisers.symmetric_int8().sink,)
    return codec.arguments(AdaLN(pieces, (bfloat16,), bfloat16, sinks))


def norm_rope_backward(new):
    norm = NormBackward(Norm("rms", 1e-6, of(new(16))), Gradient(None, sums=1))
    shape, rotation = (2, 21, 3, 16), turn(new, 21, 8, True)
    piece = HeadsBackward(new(*shape), Gradient(0, bfloat16), new(*shape), norm, rotation)
    return codec.arguments(NormRopeBackward((piece,), run=8))


def adaln_backward(new):
    scaled = ModulationBackward(new(2, 21, 24), of(new(24)), Gradient(None, sums=1))
    norm, branch = NormBackward(Norm("layer", 1e-6)), BranchBackward(Gradient(2, bfloat16, 3))
    total, passed = new(2, 21, 24), new(2, 21, 24)
    piece = RowsBackward((scaled,), Gradient(0, bfloat16), total, norm, passed, branch)
    return codec.arguments(AdaLNBackward((piece,), run=8))


def activation_backward(new):
    piece = ColumnsBackward(new(2, 21, 24), Gradient(0, bfloat16, 1), new(2, 21, 24), "gelu")
    return codec.arguments(ActivationBackward((piece,), run=8))


def sum_runs(new):
    pieces = Runs(new(2, 5, 24, dtype=float32)), Runs(new(1, 3, 64, dtype=float32), bfloat16)
    return codec.arguments(SumRuns(pieces))


def conv_window(new):
    pixels = Pixels(new(2, 3, 4, 5, 16), (link("plus", new(16)),), bfloat16)
    pieces = Frames(Pixels(new(2, 16, 2, 4, 5).movedim(1, -1))), Frames(pixels, Norm("rms", 1e-6))
    return codec.arguments(Window(pieces, bfloat16, (Border(), *[Border(1, 1)] * 2), zeros=8))


def group_moments(new):
    return codec.arguments(Moments(Pixels(new(2, 1, 4, 5, 16)), groups=4, runs=3))


def winograd(new):
    return new(2, 4, 5, 7, 16).movedim(-1, 1), new(8, 16, 3, 3, 3), [0, 1, 1], 100


def attention_parts(new):
    return *(new(2, tokens, 4, 64).transpose(1, 2) for tokens in (9, 140, 140)), None, 130


def attention_merge(new):
    blend = Blend(new(2, 5, 32), new(2, 5, 2, dtype=float32), new(2, 5, 2, dtype=float32))
    return codec.arguments(AttentionMerge(new(2, 5, 32), blend))


def learning(sample):
    def with_gradients(new):
        return sample(lambda *shape, **options: new(*shape, **options).requires_grad_())

    return with_gradients


def linear_gelu(new):
    return new(24), new(5, 16), new(24, 16).t()


def linear_cat(new):
    return new(24), [new(5, 16), new(5, 8)], new(24, 24).t()


def linear_sum(new):
    return new(5, 24), [new(5, 4), new(5, 16)], [new(4, 24), new(24, 16).t()], [0.5, 1.0], False


def joined_rows(new):
    return ([new(5, 24), new(3, 24)],)


SAMPLES = {
    "norm_rope": norm_rope,
    "norm_rope_": norm_rope,
    "adaln": adaln,
    "adaln_": adaln,
    "activation": activation,
    "norm_rope_backward": norm_rope_backward,
    "adaln_backward": adaln_backward,
    "activation_backward": activation_backward,
    "activation_backward_": activation_backward,
    "sum_runs": sum_runs,
    "conv_window": conv_window,
    "group_moments": group_moments,
    "winograd": winograd,
    "attention_parts": attention_parts,
    "attention_merge": attention_merge,
    "attention_merge_": attention_merge,
    "linear_gelu": linear_gelu,
    "linear_cat": linear_cat,
    "linear_sum": linear_sum,
    "linear_sum_": linear_sum,
    "joined_rows": joined_rows,
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "sample"),
    [
        *SAMPLES.items(),
        ("adaln", adaln_with_a_sink),
        ("adaln_", adaln_with_a_sink),
        ("norm_rope", learning(norm_rope)),
        ("adaln", learning(adaln)),
    ],
)
def test_opcheck(name, sample, device):
    def new(*shape, dtype=bfloat16):
        return torch.randn(shape, dtype=dtype, device=device)

    outcomes = torch.library.opcheck(getattr(torch.ops.fx_fusion, name).default, sample(new))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_every_op_has_a_sample():
    defined = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    assert {name for space, _, name in defined if space == "fx_fusion"} == set(SAMPLES)
