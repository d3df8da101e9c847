"""The sinks give the codes and scales of torchao's own code, and its matmul takes them."""

from dataclasses import replace

import eager_quantisers as eager
import pytest
import torch
from harness import DEVICES

from fx_fusion import ops
from fx_fusion._forms import codec
from fx_fusion._forms.sink import Operation
from fx_fusion._fusions.activation.form import Activation, Columns

ao = pytest.importorskip("torchao.quantization")


def through(sink, x):
    def on_device(steps):
        """A GPU divides by a Python number as a product with its float32 reciprocal."""
        return tuple(
            Operation("times", torch.tensor(step.value).reciprocal().item())
            if step.kind == "over" and x.is_cuda
            else step
            for step in steps
        )

    codes = replace(sink.codes, steps=on_device(sink.codes.steps))
    scales = tuple(replace(scale, steps=on_device(scale.steps)) for scale in sink.scales)
    form = Activation((Columns(x),), x.dtype, replace(sink, codes=codes, scales=scales))
    return torch.ops.fx_fusion.activation(*codec.arguments(form))


def activations(device):
    x = torch.randn(512, 384) * torch.randn(512, 1).mul(4).exp()
    x[0], x[1] = 0, x[1] * 1e-38
    return x.to(device, torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("group", [None, 128])
def test_fp8(device, group):
    primitives, x = ao.quant_primitives, activations(device)
    scales = primitives._choose_scale_float8(x, [1, group or x.shape[-1]])
    codes, got_scales = through(eager.fp8(group=group).sink, x)
    eager.assert_same_bits(got_scales, scales)
    eager.assert_same_bits(codes, primitives._quantize_affine_float8(x, scales))


@pytest.mark.parametrize("device", DEVICES)
def test_int8(device):
    x = activations(device)
    theirs = ao.Int8Tensor.from_hp(x, ao.PerRow())
    codes, scales = through(eager.symmetric_int8().sink, x)
    eager.assert_same_bits(scales, theirs.scale.float())
    eager.assert_same_bits(codes, theirs.qdata)


@pytest.mark.gpu
def test_the_scaled_matmul_takes_our_scales():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 matmuls")
    x, weight = activations("cuda")[2:7], activations("cuda")[16:48]
    (a, a_scales), (b, b_scales) = ops.quantise(x), ops.quantise(weight)
    got = torch._scaled_mm(a, b.t(), a_scales, b_scales.t(), out_dtype=torch.bfloat16)
    # In units of the scales, where a wrong one is off by its ratio to the right one.
    want = a.double() @ b.double().t()
    error = got.double() / a_scales / b_scales.t() - want
    assert error.norm() < 2**-7 * want.norm()
