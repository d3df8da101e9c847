"""One unmodified FLUX block with random weights: what is fused in it, and what that gains."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import FluxPosEmbed, FluxTransformerBlock
from torch import nn

import fx_fusion

HEAD, DTYPE = 128, torch.bfloat16


def flux_block(heads: int, image: int, text: int) -> tuple[nn.Module, dict[str, Any]]:
    width = heads * HEAD
    block = FluxTransformerBlock(width, heads, HEAD).to(DTYPE).eval()
    positions = torch.randint(64, (text + image, 3))
    return block, {
        "hidden_states": torch.randn(1, image, width, dtype=DTYPE),
        "encoder_hidden_states": torch.randn(1, text, width, dtype=DTYPE),
        "temb": torch.randn(1, width, dtype=DTYPE),
        "image_rotary_emb": FluxPosEmbed(10000, [16, 56, 56])(positions),
    }


def quantise_to_fp8(block: nn.Module) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_
    from torchao.quantization.quantize_.common import KernelPreference

    def sees_tokens(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and "norm" not in name

    fp8 = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), kernel_preference=KernelPreference.TORCH, set_inductor_config=False
    )
    quantize_(block, fp8, filter_fn=sees_tokens)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        # On a GPU, the sizes of a 1024 × 1024 image.
        block, inputs = flux_block(24, 4096, 512) if on_gpu else flux_block(2, 64, 16)
    print(fx_fusion.explain(block, **inputs))

    print("\nIn bf16:")
    fx_fusion.compare(block, **inputs)
    if on_gpu and torch.cuda.get_device_capability() >= (8, 9):
        print("\nIn FP8, with a scale for each row:")
        quantise_to_fp8(block)
        fx_fusion.compare(block, **inputs)


if __name__ == "__main__":
    main()
