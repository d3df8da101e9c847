"""Block-scaled quantisers, in torchao's spellings and by hand. Each gives codes, then scales."""

import torch
import torch.nn.functional as F
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2
from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale


def mx(dtype, mode, swizzled=True):
    return lambda x: to_mx(x, dtype, 32, mode, swizzled)[::-1]


def nvfp4(scale_of, swizzled=True):
    def quantise(x):
        made = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale_of(x), is_swizzled_scales=swizzled)
        return made.qdata, made.scale

    return quantise


TORCHAO = {
    "mxfp8": mx(e4m3, Mode.RCEIL),
    "mxfp8 floor": mx(e4m3, Mode.FLOOR, swizzled=False),
    "mxfp8 ceil e5m2": mx(e5m2, Mode.CEIL),
    "mxfp8 even": mx(e4m3, Mode.EVEN),
    "mxfp4": mx(torch.float4_e2m1fn_x2, Mode.RCEIL),
    "mxfp4 floor": mx(torch.float4_e2m1fn_x2, Mode.FLOOR, swizzled=False),
    "nvfp4": nvfp4(lambda x: per_tensor_amax_to_scale(x.abs().max())),
    "nvfp4 static": nvfp4(lambda x: x.new_ones(3, dtype=torch.float32).cumsum(0)[-1] / 70),
    "nvfp4 alone": nvfp4(lambda x: None, swizzled=False),
}


def in_blocks(x, size):
    blocks = x.float().unflatten(-1, (-1, size))
    return blocks, blocks.abs().amax(-1, keepdim=True)


def tiled(scales):
    rows, columns = scales.shape
    whole = F.pad(scales, (0, -columns % 4, 0, (rows + 127) // 128 * 128 - rows))
    return whole.view(-1, 4, 32, whole.shape[1] // 4, 4).transpose(1, 3).flatten()


def kept_as_a_float(x):
    blocks, peak = in_blocks(x, 32)
    scale = torch.exp2(torch.ceil(torch.log2(peak / 448)))
    return (blocks / scale).clamp(-448, 448).to(e4m3).flatten(-2), scale.squeeze(-1)


def by_a_power_in_rows(x):
    exponent = (
        (x.abs().amax(-1, keepdim=True).clamp_min(1e-4).log2().floor() - 8).float().clamp(max=127)
    )
    return (x.float() * 2**-exponent).clamp(-448, 448).to(e4m3), (exponent + 127).to(torch.uint8)


def cast_to_e8m0(x):
    blocks, peak = in_blocks(x, 32)
    scale = (peak / 224).masked_fill(peak < 1e-35, 0).to(torch.float8_e8m0fnu)
    return (blocks / scale.float()).clamp(-448, 448).to(e4m3).flatten(-2), scale


def from_the_bits_of_bfloat16(x):
    blocks = x.flatten(0, -2).unflatten(-1, (-1, 32))
    bits = blocks.abs().amax(-1).view(torch.int16)
    exponent = ((bits >> 7 & 0xFF) - 8).clamp(1, 254)
    codes = blocks / (exponent << 7).view(torch.bfloat16)[..., None]
    return codes.clamp(-448, 448).to(e4m3).flatten(1), tiled(exponent.to(torch.uint8))


def by_comparisons(x, ties=(1, 0, 1, 0, 1, 0, 1)):
    """With the first code in the upper half of a byte. `ties` has 1 where one goes down."""
    blocks, peak = in_blocks(x, 16)
    scale = (peak / 6).clamp(2**-6, 448).to(e4m3)
    scaled = (blocks / scale.float()).flatten(-2)
    size, edges = scaled.abs(), zip((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0), ties, strict=True)
    codes = sum((size > edge if down else size >= edge).to(torch.uint8) for edge, down in edges)
    codes = codes + (scaled < 0).to(torch.uint8) * 8
    return codes[..., ::2] * 16 + codes[..., 1::2], scale.squeeze(-1)


_BY_HAND = (
    kept_as_a_float,
    by_a_power_in_rows,
    cast_to_e8m0,
    from_the_bits_of_bfloat16,
    by_comparisons,
)
QUANTISERS = TORCHAO | {each.__name__: each for each in _BY_HAND}
