"""Block-scaled quantisers through Inductor, and what only looks like one."""

from functools import partial

import pytest
import torch
from harness import DEVICES, everywhere, first_call
from rewritten import rewritten

from fx_fusion._forms import codec
from fx_fusion.patterns.graph import nodes

pytest.importorskip("torchao")
from block_scales import QUANTISERS, by_comparisons, in_blocks, nvfp4, tiled
from torchao.prototype.mx_formats import kernels


def rows(count=70, device="cpu"):
    return torch.randn(count, 160, device=device).bfloat16()


def assert_same_bytes(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert (mine.dtype, mine.stride()) == (theirs.dtype, theirs.stride())
        assert mine.view(torch.uint8).equal(theirs.view(torch.uint8))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_symbolic_rows(name, device):
    torch._dynamo.mark_dynamic(x := rows(300, device), 0)
    with everywhere(), torch.no_grad():
        compiled, first = first_call(QUANTISERS[name], x)
        assert first.ops == ["activation"] * (1 + (name == "nvfp4"))
        for x in (rows(count, device) for count in (300, 257, 1000)):
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_same_bytes(compiled(x), QUANTISERS[name](x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_activation_is_rounded_as_in_eager_mode(dtype):
    def model(x):
        return QUANTISERS["nvfp4 alone"](torch.nn.functional.gelu(x.to(dtype)))

    (call,) = nodes.our_calls(rewritten(model, rows()).after)
    assert codec.decode(call.args[2])[1].dtype == dtype


def test_other_ties_are_declined():
    result = rewritten(partial(by_comparisons, ties=(1,) * 7), rows())
    assert result.reasons == [
        "its 4-bit codes differ from e2m1 with ties to even, and each sign kept"
    ]


def test_a_view_of_swizzled_scales_stays_one():
    def quantise(x):
        codes, scales = QUANTISERS["mxfp8"](x)
        return codes, scales, scales.view(torch.uint8).view(-1, 16)

    result = rewritten(quantise, rows())
    assert result.leftovers == [] and result.output[1].data_ptr() == result.output[2].data_ptr()


@pytest.mark.parametrize("dims", [(1,), (0, 1)])
def test_other_readers_of_a_scale_cost_no_site(dims):
    def model(x, shift):
        y = torch.nn.functional.layer_norm(x, (160,)) * (1 + shift) + shift
        scale = y.abs().amax(dims, keepdim=True).float() / 448
        codes = (y.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes, scale.log2(), scale * codes.float().mean()

    result = rewritten(model, rows(), rows(1))
    assert {"modulate", "quantise"} <= result.fused.keys() and not result.reasons


def test_a_scale_for_the_tensor_from_another_statistic():
    def model(x, shift):
        y = torch.nn.functional.layer_norm(x, (160,)) * (1 + shift) + shift
        return y, *nvfp4(lambda y: y[0].float().sum().abs() / 100)(y)

    result = rewritten(model, rows(), rows(1))
    assert result.fused == {"modulate": 1, "quantise": 1}
    y, *rest = result.output
    assert_same_bytes(rest, nvfp4(lambda y: y[0].float().sum().abs() / 100)(y))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nvfp4 alone", "mxfp4"])
def test_floats_that_become_inputs(name, device):
    result = rewritten(QUANTISERS[name], x := rows(device=device), dynamic=True)
    assert result.fused == {"quantise": 1}
    assert_same_bytes(result.output, QUANTISERS[name](x))


def test_a_quotient_in_float16():
    def quantise(x):
        blocks = x.unflatten(-1, (-1, 16))
        scale = blocks.abs().amax(-1, keepdim=True) / 6
        return kernels.pack_uint4(kernels.f32_to_f4_unpacked((blocks / scale).float())), scale

    result = rewritten(quantise, x := rows().half())
    assert result.fused == {"quantise": 1}
    assert_same_bytes(result.output, quantise(x))


LAYOUTS = {
    "other runs": lambda x: (
        torch.nn.functional.pad(x, (0, 3, 0, 58)).view(2, 64, 2, 4).transpose(0, 2).flatten()
    ),
    "filled with ones": lambda x: tiled(torch.nn.functional.pad(x, (0, 3), value=1)),
    "zeros in front": lambda x: tiled(torch.nn.functional.pad(x, (0, 0, 58, 0))),
    "a spare tile": lambda x: tiled(torch.nn.functional.pad(x, (0, 0, 0, 128))),
    "transposed": lambda x: tiled(x.T),
    "other rows": lambda x: tiled(x.view(35, 10)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_another_layout_is_left_to_inductor(name):
    def quantise(x):
        blocks, peak = in_blocks(x, 32)
        exponent = (peak.view(torch.int32) >> 23) - 8
        codes = (blocks / (exponent << 23).view(torch.float32)).clamp(-448, 448)
        return codes.to(torch.float8_e4m3fn), LAYOUTS[name](exponent.to(torch.uint8).squeeze(-1))

    result = rewritten(quantise, x := rows())
    assert result.fused == {"quantise": 1} and result.leftovers
    assert_same_bytes(result.output, quantise(x))


def test_scales_both_plain_and_swizzled():
    def quantise(x):
        codes, scales = QUANTISERS["nvfp4 alone"](x)
        return codes, scales, tiled(scales.view(torch.uint8))

    result = rewritten(quantise, x := rows())
    assert (result.fused, result.leftovers) == ({"quantise": 1}, [])
    assert_same_bytes(result.output, quantise(x))
