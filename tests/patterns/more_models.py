"""Architectures outside the zoo, built as the zoo's are."""

import more_diffusers
import more_transformers
import torch
from zoo import _cast, _Inputs, _randomise

KINDS = ("norm_rope", "norm_only", "rope_only", "modulate")
MODELS = {**more_diffusers.MODELS, **more_transformers.MODELS}


def build(name, dtype):
    torch.manual_seed(0)
    with torch.no_grad():
        model, inputs = MODELS[name][0](_Inputs(torch.device("cpu"), dtype))
        _randomise(model)
    _cast(model, dtype)
    return model.eval().requires_grad_(False), inputs


def expected_counts(name):
    return dict(zip(KINDS, MODELS[name][1], strict=True))
