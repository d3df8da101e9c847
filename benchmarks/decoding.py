"""A language model's step for one token, with a static cache."""

from typing import Any

import torch
from torch import Tensor, nn


class Decoder(nn.Module):
    """Calls the layers of `model` as its own forward does, but always at the same position.

    Each layer has a cache of its own, in which it is layer 0, so that all share compiled code.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self._caches = model, list[Any]()
        self._repeated_blocks = [type(model.layers[0]).__name__]
        for layer in model.layers:
            layer.self_attn.layer_idx = 0

    def forward(self, input_ids: Tensor, mask: Tensor, position: Tensor, **_: Any) -> tuple[Tensor]:
        model = self.model
        hidden = model.embed_tokens(input_ids)
        if not self._caches:
            self._caches = [self._random_cache(hidden, mask.shape[-1]) for _ in model.layers]
        lengths = [cache.layers[0].cumulative_length for cache in self._caches]
        torch._foreach_copy_(lengths, [position] * len(lengths))
        tables = model.rotary_emb(hidden, position.view(1, 1))
        for layer, cache in zip(model.layers, self._caches, strict=True):
            hidden = layer(
                hidden, attention_mask=mask, position_embeddings=tables, past_key_values=cache
            )
        return (model.norm(hidden),)

    def _random_cache(self, hidden: Tensor, length: int) -> Any:
        from transformers.cache_utils import Cache, StaticLayer

        config, cache = self.model.config, Cache(layers=[StaticLayer(length)])
        shape = (len(hidden), config.num_key_value_heads, length, config.head_dim)
        cache.update(*hidden.new_empty(2, *shape).normal_(), 0)
        return cache
