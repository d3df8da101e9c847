"""A forward and a backward, which leave every `.grad` as it was."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fx_fusion._compare.results import tensors_in


class Trained(NamedTuple):
    results: Any
    gradients: list[Any]  # None for a leaf that got none


class Step:
    """It goes back from a loss, which is a first result with no dimensions, or else from all
    results with fixed random gradients."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._leaves = [each for each in tensors if each.requires_grad and each.is_leaf]
        self._seeds: list[Tensor | None] = []

    def __call__(self, forward: Callable[[], Any]) -> Trained:
        with torch.enable_grad():
            results = tensors_in(forward())
        if not (ends := [each for each in results if each.requires_grad]):
            raise ValueError("model: expected a result that needs a gradient, got none")
        ends = ends[:1] if ends[0].dim() == 0 else ends
        self._seeds = self._seeds or list(map(_seed, ends))
        torch.autograd.backward(ends, self._seeds)  # type: ignore[arg-type]
        gradients = [leaf.grad for leaf in self._leaves]
        self._set_gradients([None] * len(gradients))
        return Trained([each.detach() for each in results], gradients)

    @contextlib.contextmanager
    def with_no_gradients_before(self) -> Iterator[None]:
        before = [leaf.grad for leaf in self._leaves]
        self._set_gradients([None] * len(before))
        try:
            yield
        finally:
            self._set_gradients(before)

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            leaf.grad = gradient


def _seed(end: Tensor) -> Tensor | None:
    generator = torch.Generator(end.device).manual_seed(0)
    return torch.empty_like(end).normal_(generator=generator) if end.dim() else None
