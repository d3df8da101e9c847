"""Finds what was worked out for an earlier call with the same layouts. This is the hot path."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from torch import Tensor

from fx_fusion._runtime.strided import LOW_BITS
from fx_fusion._torch.tensors import layout_matcher

_MOST_PLANS = 4096
_MOST_RECENT = 4  # the streams of one block share a form, and take turns

P = TypeVar("P")


class PlanCache(Generic[P]):
    """Reading layouts in Python takes longer than a launch, so C++ compares the recent ones."""

    def __init__(self, make: Callable[[int, list[Tensor], Any, list[int]], P]) -> None:
        self._make = make
        self._plans: dict[Any, P] = {}
        self._recent: dict[Any, tuple[tuple[Callable[..., bool], P], ...]] = {}

    def get(self, inputs: int, tensors: list[Tensor], form: Hashable, pointers: list[int]) -> P:
        call = (form, inputs, *[pointer & LOW_BITS for pointer in pointers])
        recent = self._recent.get(call, ())
        for matches, plan in recent:
            if matches(*tensors):
                return plan

        key = (call, *[(t.shape, t.stride(), t.dtype, t.get_device()) for t in tensors])
        if (found := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
                self._recent.clear()
            found = self._plans[key] = self._make(inputs, tensors, form, pointers)
        self._recent[call] = ((layout_matcher(tensors), found), *recent[: _MOST_RECENT - 1])
        return found
