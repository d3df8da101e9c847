"""One warning for inference that loses its sites because gradients are on."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fx_fusion._compiler.decide import NEEDED_BY_BACKWARD
from fx_fusion._compiler.pipeline import Outcome
from fx_fusion._torch import tracing

_has_warned = False


def warn_if_sites_are_lost(outcomes: list[Outcome]) -> None:
    global _has_warned
    if not _has_warned and any(each.row.reason == NEEDED_BY_BACKWARD for each in outcomes):
        _has_warned = True
        warnings.warn(
            "fx_fusion leaves sites unfused because gradients are on, though the model is in eval "
            "mode. Run inference under torch.no_grad() or torch.inference_mode().",
            stacklevel=2,
        )


def looks_like_inference(inputs: Sequence[Any]) -> bool:
    """Whoever froze a weight, or asked for an input's gradient, means to have gradients."""
    floats = [each for each in inputs if isinstance(each, Tensor) and each.is_floating_point()]
    weights = [each for each in floats if isinstance(each, nn.Parameter)]
    if not (torch.is_grad_enabled() and weights and all(each.requires_grad for each in weights)):
        return False
    if any(x.requires_grad and x.is_leaf and not isinstance(x, nn.Parameter) for x in floats):
        return False
    modules = tracing.traced_modules()
    return bool(modules) and not any(each.training for each in modules)
