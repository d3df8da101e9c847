"""Unmodified convolutional models of diffusers with random weights, and one call of each."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

Call = tuple[nn.Module, tuple[Any, ...]]


class Chunk(nn.Module):
    """One call of a causal decoder or encoder. It gives the frames, and the next call's cache."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, x: Tensor, cache: list[Any]) -> tuple[Tensor, list[Tensor]]:
        cache = list(cache)
        frames = self.part(x, feat_cache=cache, feat_idx=[0])
        return frames, [each for each in cache if isinstance(each, Tensor)]


@dataclass(frozen=True)
class Vae:
    model: str
    shape: tuple[int, ...]  # of the input
    config: dict[str, Any]
    narrow: dict[str, Any]  # for a smoke test
    earlier: int | None = None  # the chunks that a causal model has seen
    part: str = "decoder"
    tiny_area: tuple[int, ...] = (5, 6)

    def build(self, device: str, tiny: bool, dtype: torch.dtype = torch.bfloat16) -> Any:
        import diffusers

        torch.manual_seed(0)
        with torch.device(device):
            model = getattr(diffusers, self.model)(**self.config | (self.narrow if tiny else {}))
        return nn.Module.to(model, dtype).eval().requires_grad_(False)

    def load(self, device: str, tiny: bool, dtype: torch.dtype = torch.bfloat16) -> Call:
        model = self.build(device, tiny, dtype)
        shape = (*self.shape[:-2], *self.tiny_area) if tiny else self.shape

        def draw(*sizes: int) -> Tensor:
            return torch.randn(sizes, dtype=dtype, device=device)

        if self.part == "unet":
            images, config = shape[0], model.config
            text = draw(images, 77, config.cross_attention_dim)
            added = {"text_embeds": draw(images, 1280), "time_ids": draw(images, 6)}
            return model, (draw(*shape), draw(images), text, None, None, None, None, added)
        half = getattr(model, self.part)
        if self.earlier is None:
            return half, (draw(*shape),)
        model.clear_cache()
        cache = model._feat_map if self.part == "decoder" else model._enc_feat_map
        for at in range(self.earlier):  # a clip begins with a single frame
            first = {"first_chunk": at == 0} if self.part == "decoder" else {}
            half(draw(*shape)[:, :, : None if at else 1], feat_cache=cache, feat_idx=[0], **first)
            torch.cuda.empty_cache()  # the other workers need room
        return Chunk(half), (draw(*shape), cache)


FLUX = Vae(
    "AutoencoderKL",
    (1, 16, 128, 128),
    {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    | {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16},
    {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    | {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4},
)
_NARROW_WAN = {"base_dim": 8, "dim_mult": [1, 2, 2], "num_res_blocks": 1}
_NARROW_WAN |= {"temperal_downsample": [True, True]}
WAN21 = Vae("AutoencoderKLWan", (1, 16, 1, 60, 104), {}, _NARROW_WAN, earlier=3)
WAN21_ENCODER = replace(WAN21, shape=(1, 3, 4, 480, 832), part="encoder", tiny_area=(12, 20))
WAN22 = Vae(
    "AutoencoderKLWan",
    (1, 48, 1, 44, 80),
    {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
    | {"in_channels": 12, "out_channels": 12},
    _NARROW_WAN | {"decoder_base_dim": 8},
    earlier=3,
)
QWEN_IMAGE = Vae("AutoencoderKLQwenImage", (1, 16, 1, 128, 128), {}, _NARROW_WAN, earlier=0)
LTX2 = Vae(
    "AutoencoderKLLTX2Video",
    (1, 128, 8, 16, 24),
    {},
    {"block_out_channels": (16, 32, 64, 64), "layers_per_block": (1,) * 5}
    | {"decoder_block_out_channels": (16, 32, 64), "decoder_layers_per_block": (1,) * 4},
    tiny_area=(2, 3),
)
SDXL_UNET = Vae(
    "UNet2DConditionModel",
    (2, 4, 128, 128),
    {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D")}
    | {"up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")}
    | {"block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20)}
    | {"transformer_layers_per_block": (1, 2, 10), "cross_attention_dim": 2048}
    | {"use_linear_projection": True, "addition_embed_type": "text_time"}
    | {"addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2816},
    {"block_out_channels": (32, 64, 64), "attention_head_dim": 2, "layers_per_block": 1}
    | {"transformer_layers_per_block": 1, "cross_attention_dim": 32, "norm_num_groups": 8},
    part="unet",
    tiny_area=(8, 12),
)
