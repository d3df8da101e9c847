"""From how many keys on a split pays, by timing a sample of the attention on this card."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from fx_fusion._fusions import timing
from fx_fusion._fusions.attention.parts import attend, cut_of
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.attention.finder import KEYS_IN_A_TILE, Attention, are_aligned

_CLEAR_GAIN = 0.02  # of the attention's time
_COPIES = 4  # of the short call's batch. Alone it would time the host
_TURNS = 5
_NEVER = 2**62
_SCORES = 2**32  # in the sample: a few milliseconds, and many waves of blocks


def fewest_keys(form: Attention[View], like: torch.Tensor) -> int:
    """What whole tiles save grows with the keys. The second call and the merge do not."""
    sizes = _sample(form)
    rest, *took = timing.times(_in_turns, like.device, like.dtype, sizes)
    whole, aligned, keys = median(took[::2]), median(took[1::2]), sizes[3]
    saved_by_key = (1 - _CLEAR_GAIN) * whole / keys - aligned / cut_of(keys)
    return math.ceil(rest / _COPIES / saved_by_key) if saved_by_key > 0 else _NEVER


def _sample(form: Attention[View]) -> tuple[int, ...]:
    """All of the keys, for as many of the heads and queries as it takes."""
    batch, heads, queries, width = map(example_size, form.q.shape)
    _, shared, keys, values = map(example_size, form.v.shape)
    keys += KEYS_IN_A_TILE // 2 if are_aligned(keys) else 0  # as a later length may be
    group = heads // shared
    kept = min(batch * shared, max(1, _SCORES // (group * queries * keys)))
    return kept * group, kept, min(queries, _SCORES // (group * keys) + 2), keys, width, values


def _in_turns(
    draw: Callable[..., torch.Tensor], sizes: tuple[int, ...]
) -> Iterator[Callable[[], Any]]:
    """In turns, as a card's clock varies by more than the gain."""
    heads, shared, queries, keys, width, values = sizes
    shapes = (queries, heads, width), (keys, shared, width), (keys, shared, values)
    (q, k, v), cut = (draw(1, *shape).transpose(1, 2) for shape in shapes), cut_of(keys)
    whole, aligned = partial(attend, q, k, v), partial(attend, q, k[:, :, :cut], v[:, :, :cut])
    q, k, v = (x.repeat(_COPIES, 1, 1, 1) for x in (q, k[:, :, cut:], v[:, :, cut:]))
    first, _ = attend(q, k, v)
    # A sum moves the bytes that the merge does, and needs no compiling.
    yield lambda: first.add_(attend(q, k, v)[0])
    yield from (whole, aligned) * _TURNS
