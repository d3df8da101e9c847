"""A sum over tokens has two steps: a float32 row for each run of tokens, and their total."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

from fx_fusion._ends import sums as sum_runs
from fx_fusion._forms import codec
from fx_fusion._forms.gradient import Runs, SumRuns

LONGEST_RUN = 1024
_USUAL_LENGTH, _SHORTEST = 16, 4
_VALUES_IN_AN_SM = 8192  # 512 threads, for which every backward kernel leaves the registers
_SMS = 128  # where the reference stands in for a GPU


def length_for(gradients: Sequence[Tensor], token_dim: int) -> int:
    """The shortest with which the runs of these pieces all start at once.

    A few more would take a wave of their own. A symbolic size gets one length, and so no guard.
    """
    if has_free_symbols(gradients):
        return _USUAL_LENGTH
    device, width = gradients[0].device, max(x.shape[token_dim:][1:].numel() for x in gradients)
    is_a_gpu = device.type == "cuda"
    sms = torch.cuda.get_device_properties(device).multi_processor_count if is_a_gpu else _SMS
    room = sms * max(1, _VALUES_IN_AN_SM // max(1, width)) * width
    room -= sum(x.numel() // max(1, x.shape[token_dim]) for x in gradients)  # for the last runs
    length = -(-sum(x.numel() for x in gradients) // max(1, room))
    most = max(x.shape[token_dim] for x in gradients)
    return max(_SHORTEST, min(length, most, LONGEST_RUN))


def totals(sums: Sequence[Tensor], dim: int) -> list[Tensor]:
    """`x.sum(dim, keepdim=True)` for each."""
    if not sums or any(statically_known_true(x.numel() == 0) for x in sums):
        return [x.sum(dim, keepdim=True) for x in sums]
    pieces = tuple(Runs(x[None].flatten(dim + 1).flatten(0, -3)) for x in sums)
    found = sum_runs.functional(*codec.arguments(SumRuns(pieces)))
    pairs = zip(sums, found, strict=True)
    return [total.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x, total in pairs]
