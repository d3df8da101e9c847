"""The ways in which people run a model: as it is, or with linear layers quantised by torchao."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from benchmarks.case import Settings

USES = ("bf16", "fp8_row", "fp8_tensor", "int8")
FEWEST_TOKENS, FEWEST_TINY_TOKENS = 17, 3


def apply(settings: Settings, blocks: Sequence[nn.Module], run: Callable[[], Any]) -> None:
    """Changes `blocks` in place. `run` calls each of them."""
    if settings.use == "bf16":
        return
    for layer in _token_layers(blocks, run, FEWEST_TINY_TOKENS if settings.tiny else FEWEST_TOKENS):
        _quantise(layer, settings.use)


def _token_layers(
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
