"""The ways in which people run a model: as it is, quantised, with a LoRA, or in training."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.case import Settings

# Each has a quantisation, or None, and says whether there are adapters.
USES = {
    "bf16": (None, False),
    "fp8_row": ("fp8_row", False),
    "fp8_tensor": ("fp8_tensor", False),
    "int8": ("int8", False),
    "int8_weights": ("int8_weights", False),
    "lora": (None, True),
    "lora_fp8_row": ("fp8_row", True),
    "lora_int8_weights": ("int8_weights", True),
    "train_lora": (None, True),
    "train_full": (None, False),
}
FEWEST_TOKENS, FEWEST_TINY_TOKENS = 17, 3
LORA_RANK = 32


def apply(settings: Settings, blocks: Sequence[nn.Module], run: Callable[[], Any]) -> None:
    """Changes `blocks` in place. `run` calls each of them."""
    if settings.use == "bf16":
        return
    quantisation, has_adapters = USES[settings.use]
    layers = token_layers(blocks, run, FEWEST_TINY_TOKENS if settings.tiny else FEWEST_TOKENS)
    for block in blocks if has_adapters else ():
        add_adapters(block, layers)
    for layer in layers if quantisation else ():
        _quantise(layer, quantisation)
    for block in blocks if settings.use == "train_full" else ():
        block.requires_grad_(True)


def is_training(settings: Settings) -> bool:
    return settings.use.startswith("train")


def unquantised(settings: Settings) -> Settings:
    quantisation, has_adapters = USES[settings.use]
    return replace(settings, use="lora" if has_adapters else "bf16") if quantisation else settings


def add_adapters(
    block: nn.Module, layers: Container[nn.Module], rank: int = LORA_RANK, alpha: int = 8
) -> None:
    """A LoRA that stays unmerged, as it does wherever adapters are swapped."""
    import peft

    torch.manual_seed(0)  # the reference gets the same adapters
    names = [name for name, layer in block.named_modules() if layer in layers]
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=names, init_lora_weights=False
    )
    peft.inject_adapter_in_model(config, block)


def token_layers(
    blocks: Sequence[nn.Module], run: Callable[[], Any], fewest: int
) -> list[nn.Linear]:
    """The linear layers that see tokens. Nobody quantises those that see one row."""
    rows: dict[nn.Linear, int] = {}

    def note(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        rows[layer] = inputs[0][..., 0].numel()

    layers = [each for block in blocks for each in block.modules() if isinstance(each, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()
    return [layer for layer, count in rows.items() if count >= fewest]


def _quantise(layer: nn.Linear, use: str) -> None:
    from torchao import quantization as ao
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    granularity = ao.PerTensor() if use == "fp8_tensor" else ao.PerRow()
    # Left to itself, `quantize_` turns Inductor's tuning on for every variant.
    if use == "int8":
        ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    elif use == "int8_weights":
        ao.quantize_(layer, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    elif layer.weight.is_cuda:
        config = ao.Float8DynamicActivationFloat8WeightConfig
        ao.quantize_(layer, config(granularity=granularity, set_inductor_config=False))
    else:  # it refuses fp8 without a GPU
        weight = ao.Float8Tensor.from_hp(
            layer.weight,
            granularity=granularity,
            mm_config=ao.quant_api.Float8MMConfig(use_fast_accum=True),
            act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=granularity),
        )
        layer.weight = nn.Parameter(weight, requires_grad=False)
