"""Sizes at which 32-bit offsets and the limits of a grid would show."""

import cases_adaln
import cases_norm_rope
import eager_quantisers as eager
import pytest
import torch
from cases_norm_rope import EPS
from float64_formulas import assert_rounds_to, exact, normalised, rotated
from torch import bfloat16
from workspace import Workspace

from fx_fusion import ops
from fx_fusion._forms import codec
from fx_fusion._forms.common import Norm
from fx_fusion._fusions.window.form import Frames, Moments, Pixels, Window

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
LIMIT = 2**31
HEADS, WIDTH = 8, 128
ROW = HEADS * WIDTH
CHECKED = [0, 1, -3, -2, -1]  # the last three rows lie past the limit


@pytest.fixture(autouse=True)
def _room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 11 * 2**30:
        pytest.skip("needs 11 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def new(*shape):
    return torch.randn(shape, dtype=bfloat16, device=DEVICE)


def many_rows():
    return new(LIMIT // ROW + 3, ROW)


def far_rows():
    """A few rows, with a stride that is itself too large for 32 bits."""
    stride = LIMIT + ROW
    buffer = torch.empty(stride + 5 * ROW, dtype=bfloat16, device=DEVICE)
    return buffer.as_strided((2, 5, ROW), (stride, ROW, 1)).copy_(new(2, 5, ROW))


@pytest.mark.parametrize("in_place", [False, True])
def test_norm_rope_of_more_than_2_to_the_31_elements(in_place):
    q = many_rows().view(1, -1, HEADS, WIDTH)
    cos, sin = new(2, q.shape[1], WIDTH)
    normal = normalised(q[:, CHECKED], "rms", EPS)
    want = rotated(normal, cos[CHECKED, None], sin[CHECKED, None], interleaved=True)
    got = (ops.norm_rope_ if in_place else ops.norm_rope)(q, rope=(cos, sin), eps=EPS)
    assert_rounds_to((q if in_place else got)[:, CHECKED], want, bfloat16)


@pytest.mark.parametrize("function", [ops.adaln, ops.adaln_])
def test_adaln_of_more_than_2_to_the_31_elements(function):
    x, scale = many_rows(), new(ROW)
    want = normalised(x[CHECKED], "layer", EPS) * (exact(scale) + 1)
    assert_rounds_to(function(x, scale, eps=EPS)[CHECKED], want, bfloat16)


@pytest.mark.parametrize("far", ["batch", "tokens", "heads"])
def test_norm_rope_with_a_stride_past_2_to_the_31(far):
    order = {"batch": (0, 1, 2, 3), "tokens": (1, 0, 2, 3), "heads": (2, 1, 0, 3)}[far]
    q = far_rows().unflatten(2, (HEADS, WIDTH)).permute(order)
    cos, sin = far_rows().unflatten(2, (HEADS, WIDTH)).permute(order), new(*q.shape)
    want = rotated(normalised(q, "rms", EPS), cos, sin, interleaved=False)
    ops.norm_rope_(q, rope=(cos, sin), interleaved=False, eps=EPS)
    assert_rounds_to(q, want, bfloat16)


def test_adaln_with_a_stride_past_2_to_the_31():
    x, scale = far_rows(), far_rows()
    want = normalised(x, "layer", EPS) * (exact(scale) + 1)
    assert_rounds_to(ops.adaln_(x, scale, eps=EPS), want, bfloat16)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 65536), (65536, 1)])
def test_norm_rope_past_the_limit_of_grid_y(batch, tokens):
    sizes = {"batch": batch, "tokens": (tokens,), "heads": (1, 1)}
    cases_norm_rope.run(Workspace(DEVICE), table="BS", **sizes)


@pytest.mark.parametrize("rows", [(1, 65536), (65536, 1)])
def test_adaln_past_the_limit_of_grid_y(rows):
    cases_adaln.run(Workspace(DEVICE), rows=rows, per=(rows[0], 1), width=64)


def assert_quantises(x, rows=..., group=None):
    results = ops.quantise(x, group=group)
    wanted = eager.of_ops(torch.float8_e4m3fn, group)(x[rows].cpu())
    for got, want in zip(results, wanted, strict=True):
        eager.assert_same_bits(got.view(torch.uint8)[rows].view(got.dtype), want)


@pytest.mark.parametrize("group", [None, 128])
def test_quantise_of_more_than_2_to_the_31_elements(group):
    assert_quantises(many_rows(), CHECKED, group)


def test_quantise_with_a_stride_past_2_to_the_31():
    assert_quantises(far_rows())


@pytest.mark.parametrize("rows", [(1, 65536), (65536, 1)])
def test_quantise_past_the_limit_of_grid_y(rows):
    assert_quantises(new(*rows, 64))


def test_a_picture_of_more_than_2_to_the_31_elements():
    x = many_rows().view(1, 1, 5, -1, ROW)
    form = Window((Frames(Pixels(x), Norm("rms", EPS)),), bfloat16)
    (window,) = torch.ops.fx_fusion.conv_window(*codec.arguments(form))
    rows, got = (each.view(-1, ROW)[CHECKED] for each in (x, window))
    assert_rounds_to(got, normalised(rows, "rms", EPS), bfloat16)
    del window

    x.zero_().view(-1, ROW)[-1] = 4096
    (moments,) = torch.ops.fx_fusion.group_moments(*codec.arguments(Moments(Pixels(x), 32, 512)))
    counts, means, _ = moments.double().unbind(2)
    assert counts.sum() == x.numel()
    assert (counts * means).sum().item() == pytest.approx(4096 * ROW, rel=1e-4)
