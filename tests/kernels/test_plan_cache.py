"""A plan is reused for the same layouts, and for nothing else."""

import itertools

import pytest
import torch

from fx_fusion._library.plan_cache import PlanCache


def new_cache():
    serials = itertools.count()
    cache = PlanCache(lambda *call: next(serials))
    return lambda *tensors, form="f", inputs=1: cache.get(
        inputs, list(tensors), form, [each.data_ptr() for each in tensors]
    )


OTHERS = {
    "shape": lambda: torch.ones(5, 8),
    "rank": lambda: torch.ones(1, 4, 8),
    "strides": lambda: torch.ones(4, 16)[:, :8],
    "broadcast": lambda: torch.ones(8).expand(4, 8),
    "dtype": lambda: torch.ones(4, 8, dtype=torch.int32),
    "alignment": lambda: torch.ones(33)[1:].view(4, 8),
}


@pytest.mark.parametrize("position", range(2))
@pytest.mark.parametrize("difference", OTHERS)
def test_another_layout_gets_another_plan(difference, position):
    plan = new_cache()
    usual = [torch.ones(4, 8), torch.ones(4, 8)]
    other = [OTHERS[difference]() if at == position else x for at, x in enumerate(usual)]
    assert [plan(*each) for each in (usual, other, usual, other)] == [0, 1, 0, 1]


def test_another_call_gets_another_plan():
    plan, x, y = new_cache(), torch.ones(4), torch.ones(4)
    assert [plan(x, y), plan(x, y, form="g"), plan(x, y, inputs=2), plan(x)] == [0, 1, 2, 3]


def test_a_plan_outlasts_many_others_and_a_repeated_tensor():
    plan = new_cache()
    first = [plan(torch.ones(rows, 8), torch.ones(rows, 8)) for rows in range(1, 20)]
    again = [plan(*[torch.ones(rows, 8)] * 2) for rows in range(1, 20)]
    assert first == again == list(range(19))
