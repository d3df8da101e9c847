"""A sum over tokens has two steps: a float32 row for each run of tokens, and their total."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fusion._forms import Role, Runs, SumRuns, codec, tensors_of
from fx_fusion._library.backward import sum_runs
from fx_fusion._library.backward.family import (
    FEWEST_COLUMNS,
    LONGEST_RUN,
    BackwardFamily,
    runs_that_fill,
)

_SHORTEST_RUN = 4
_LONG_RUN = 32  # from here on, the rows of more runs cost next to nothing
_SYMBOLIC_RUN = 16
_SMS = 128  # where the reference stands in for a GPU


def length_for(family: BackwardFamily[Any], pieces: Sequence[Any]) -> int:
    """Gives each SM equally many runs, as a few more would take a wave of their own."""
    xs, token_dim = [next(tensors_of(piece, Role.INPUT)) for piece in pieces], family.join_dim
    if not all(isinstance(size, int) for x in xs for size in x.shape):
        return _SYMBOLIC_RUN  # which needs no guard
    on_gpu = xs[0].is_cuda
    sms = torch.cuda.get_device_properties(xs[0].device).multi_processor_count if on_gpu else _SMS
    columns = max(1, *(math.prod(x.shape[token_dim + 1 :]) for x in xs))
    fewest = sms * runs_that_fill(FEWEST_COLUMNS, columns)
    most = sms * min(family.runs_in_an_sm(piece, columns) for piece in pieces)
    tokens = sum(math.prod(x.shape[: token_dim + 1]) for x in xs)
    runs = most if tokens >= most * _LONG_RUN else fewest
    sequences = sum(math.prod(x.shape[:token_dim]) for x in xs)  # each may end in a short run
    length = math.ceil(tokens / max(runs - sequences + 1, 1))
    return max(_SHORTEST_RUN, min(length, LONGEST_RUN, max(x.shape[token_dim] for x in xs)))


def totals(sums: Sequence[Tensor], dim: int) -> list[Tensor]:
    """`x.sum(dim, keepdim=True)` for each."""
    if not sums or any(statically_known_true(x.numel() == 0) for x in sums):
        return [x.sum(dim, keepdim=True) for x in sums]
    pieces = tuple(Runs(x[None].flatten(dim + 1).flatten(0, -3)) for x in sums)
    found = sum_runs.functional(*codec.arguments(SumRuns(pieces)))
    pairs = zip(sums, found, strict=True)
    return [total.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x, total in pairs]
