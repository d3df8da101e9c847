"""Unmodified diffusers and transformers models with random weights, and their inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.decoding import Decoder

Inputs = dict[str, Any]
Size = Callable[[int], int]  # maps a token count, to shrink it for a smoke test


def _randn(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16)


def _flux(
    n: Size, channels: int = 64, text: int = 4096, axes: int = 3, tokens: int = 4096
) -> Inputs:
    return {
        "hidden_states": _randn(1, n(tokens), channels),
        "encoder_hidden_states": _randn(1, n(512), text),
        "timestep": torch.rand(1),
        "img_ids": torch.randint(0, 64, (n(tokens), axes)).float(),
        "txt_ids": torch.randint(0, 64, (n(512), axes)).float(),
    }


def _flux1(n: Size, tokens: int = 4096) -> Inputs:
    return _flux(n, tokens=tokens) | {"pooled_projections": _randn(1, 768)}


def _flux2(n: Size) -> Inputs:
    return _flux(n, 128, 15360, 4) | {"guidance": torch.rand(1)}


def _wan(latent: tuple[int, ...], per_token: bool, n: Size) -> Inputs:
    x = _randn(1, latent[0], *map(n, latent[1:]))
    timestep = 1000 * (torch.rand(1, x[0, 0].numel() // 4) if per_token else torch.rand(1))
    text = _randn(1, n(512), 4096)
    return {"hidden_states": x, "timestep": timestep, "encoder_hidden_states": text}


def _ltx2(n: Size) -> Inputs:
    return {
        "hidden_states": _randn(2, n(16) * n(16) * n(24), 128),
        "audio_hidden_states": _randn(2, n(126), 128),
        "encoder_hidden_states": _randn(2, n(1024), 3840),
        "audio_encoder_hidden_states": _randn(2, n(1024), 3840),
        "timestep": 1000 * torch.rand(2),
        "num_frames": n(16),
        "height": n(16),
        "width": n(24),
        "audio_num_frames": n(126),
    }


def _qwen_image(n: Size) -> Inputs:
    return {
        "hidden_states": _randn(1, n(64) ** 2, 64),
        "encoder_hidden_states": _randn(1, n(256), 3584),
        "timestep": torch.rand(1),
        "img_shapes": [(1, n(64), n(64))],
    }


def _hunyuan_video(n: Size) -> Inputs:
    return {
        "hidden_states": _randn(1, 16, n(16), n(40), n(64)),
        "timestep": 1000 * torch.rand(1),
        "encoder_hidden_states": _randn(1, n(256), 4096),
        "encoder_attention_mask": torch.ones(1, n(256)),
        "pooled_projections": _randn(1, 768),
        "guidance": 1000 * torch.rand(1),
    }


def _z_image(n: Size) -> Inputs:
    x, caption = _randn(16, 1, n(128), n(128)), _randn(n(128), 2560)
    return {"x": [x], "t": torch.rand(1), "cap_feats": [caption]}


def _qwen3(n: Size) -> Inputs:
    return {"input_ids": torch.randint(0, 1024, (2, n(4096))), "use_cache": False}


def _qwen3_decode(n: Size) -> Inputs:
    """One token, halfway through its cache."""
    position = torch.tensor(n(1024) // 2)
    mask = (torch.arange(n(1024)) <= position).view(1, 1, 1, -1)
    return {"input_ids": torch.randint(0, 1024, (1, 1)), "mask": mask, "position": position}


@dataclass(frozen=True)
class Workload:
    model: str
    inputs: Callable[[Size], Inputs]
    depth: dict[str, int]  # of the whole model
    config: dict[str, Any] = field(default_factory=dict)
    narrow: dict[str, int] = field(default_factory=lambda: {"num_attention_heads": 2})
    wrap: Callable[[Any], nn.Module] | None = None

    def layers(self, count: int) -> dict[str, int]:
        return dict.fromkeys(self.depth, count)

    def load(self, depth: dict[str, int], device: str, tiny: bool) -> tuple[Any, Inputs]:
        torch.manual_seed(0)
        model = self._empty(self.config | depth | (self.narrow if tiny else {}))
        for module in model.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                setattr(module, name, _random(name, empty.shape, device))
        with torch.device(device):
            inputs = self.inputs(partial(min, 4) if tiny else int)
        model = self.wrap(model) if self.wrap else model
        return model.to(device).eval(), inputs

    def _empty(self, config: dict[str, Any]) -> nn.Module:
        """With parameters on the meta device. Rotary tables are real, and keep their dtype."""
        with nn.modules.module.register_module_parameter_registration_hook(_to_meta):
            if self.model == "Qwen3Model":
                from transformers import Qwen3Config, Qwen3Model

                return Qwen3Model(Qwen3Config(**config))
            import diffusers

            return getattr(diffusers, self.model)(**config)


def _to_meta(_module: nn.Module, _name: str, parameter: Tensor) -> Any:
    return nn.Parameter(parameter.to("meta"))


def _random(name: str, shape: torch.Size, device: str) -> nn.Parameter:
    """Keeps activations near unit size through any depth."""
    values = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if len(shape) > 1:
        values.normal_(0, (3 * shape[1:].numel()) ** -0.5)
    else:
        values.normal_(1 if name == "weight" else 0, 0.02)
    return nn.Parameter(values, requires_grad=False)


FLUX = Workload("FluxTransformer2DModel", _flux1, {"num_layers": 19, "num_single_layers": 38})
FLUX_256 = replace(FLUX, inputs=partial(_flux1, tokens=256))  # an image of 256 × 256
FLUX2 = Workload("Flux2Transformer2DModel", _flux2, {"num_layers": 8, "num_single_layers": 48})
QWEN_IMAGE = Workload("QwenImageTransformer2DModel", _qwen_image, {"num_layers": 60})
WAN_1_3B = Workload(
    "WanTransformer3DModel",
    partial(_wan, (16, 21, 60, 104), False),
    {"num_layers": 30},
    {"num_attention_heads": 12, "ffn_dim": 8960},
)
WAN22_5B = Workload(
    "WanTransformer3DModel",
    partial(_wan, (48, 31, 44, 80), True),
    {"num_layers": 30},
    {"num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
)
LTX2 = Workload(
    "LTX2VideoTransformer3DModel",
    _ltx2,
    {"num_layers": 48},
    {"rope_type": "split"},
    {"num_attention_heads": 2, "cross_attention_dim": 256}
    | {"audio_num_attention_heads": 2, "audio_cross_attention_dim": 128},
)
HUNYUAN_VIDEO = Workload(
    "HunyuanVideoTransformer3DModel",
    _hunyuan_video,
    {"num_layers": 20, "num_single_layers": 40, "num_refiner_layers": 2},
)
Z_IMAGE = Workload(
    "ZImageTransformer2DModel",
    _z_image,
    {"n_layers": 30, "n_refiner_layers": 2},
    narrow={"dim": 256, "n_heads": 2, "n_kv_heads": 2},
)
QWEN3_8B = Workload(
    "Qwen3Model",
    _qwen3,
    {"num_hidden_layers": 36},
    {"vocab_size": 1024, "hidden_size": 4096, "intermediate_size": 12288}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    {"hidden_size": 64, "intermediate_size": 64},
)
QWEN3_8B_DECODE = replace(QWEN3_8B, inputs=_qwen3_decode, wrap=Decoder)
