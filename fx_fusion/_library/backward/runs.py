"""A sum over tokens has two steps: a float32 row for each run of tokens, and their total."""

import bisect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fusion._forms import Runs, SumRuns, codec
from fx_fusion._library.backward import sum_runs
from fx_fusion._library.backward.family import LONGEST_RUN, shape_of
from fx_fusion._library.family import Op, Plan
from fx_fusion._runtime.program import Launch

USUAL_LENGTH = 16  # for any number of tokens, and so without a guard
_SHORTEST_RUN = 4
_THREADS = 768  # that keep an SM busy. Each further run would only add a row to every sum
_LONG_RUN = 12  # below this, the rows cost more than half of those threads gain
_SMS = 128  # where the reference stands in for a GPU


def fitted_length(op: Op, form: Any) -> int:
    """The shortest with which all runs start at once. A few more would take a wave of their own."""

    def is_one_wave(length: int) -> bool:
        inputs, operands, text = codec.arguments(replace(form, run=length))
        tensors = inputs + operands
        plan = Plan(op, len(inputs), tensors, text, [0] * len(tensors))
        launch, threads = plan.launch(), _THREADS if length >= _LONG_RUN else _THREADS // 2
        return launch.blocks <= _slots(launch, plan.device, max(1, threads // launch.threads))

    tokens = max(shape_of(piece)[op.family.join_dim] for piece in form.pieces)
    lengths = range(_SHORTEST_RUN, min(LONGEST_RUN, -(-tokens // 2)))  # two runs are the fewest
    return _SHORTEST_RUN + bisect.bisect_left(lengths, True, key=is_one_wave)


def _slots(launch: Launch, device: torch.device, most_in_an_sm: int) -> int:
    if device.type != "cuda":
        return _SMS * most_in_an_sm
    from fx_fusion._runtime.driver import blocks_in_an_sm  # imports CUDA, which a CPU torch lacks

    sms = torch.cuda.get_device_properties(device).multi_processor_count
    try:
        return sms * min(most_in_an_sm, blocks_in_an_sm(launch, device.index))
    except RuntimeError:  # the kernel is refused, which its first launch reports
        return sms * most_in_an_sm


def totals(sums: Sequence[Tensor], dim: int) -> list[Tensor]:
    """`x.sum(dim, keepdim=True)` for each."""
    if not sums or any(statically_known_true(x.numel() == 0) for x in sums):
        return [x.sum(dim, keepdim=True) for x in sums]
    pieces = tuple(Runs(x[None].flatten(dim + 1).flatten(0, -3)) for x in sums)
    found = sum_runs.functional(*codec.arguments(SumRuns(pieces)))
    pairs = zip(sums, found, strict=True)
    return [total.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x, total in pairs]
