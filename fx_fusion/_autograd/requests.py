"""Which gradients a backward op is asked for, and how they reach the forward's tensors."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fusion._forms.common import Choice, Coefficient, Norm
from fx_fusion._forms.form import map_tensors, tensors_of
from fx_fusion._forms.gradient import Gradient, NormBackward
from fx_fusion._library import reference
from fx_fusion._torch.tensors import is_a_view


@dataclass(eq=False)
class Variable:
    """One of a forward op's tensors. In the backward, `tensor` is None unless it was saved.

    What is saved follows from `needs_gradient`, which never changes.
    """

    shape: torch.Size
    dtype: torch.dtype
    needs_gradient: bool
    tensor: Tensor | None
    gradient: Tensor | None = None
    is_done: bool = False

    @property
    def is_wanted(self) -> bool:
        return self.needs_gradient and not self.is_done

    def add(self, gradient: Tensor) -> None:
        if not self.is_wanted:
            return
        # Inductor would make a pass of a sum over dimensions of one.
        if not same_sizes(self.shape, gradient.shape):
            gradient = gradient.sum_to_size(self.shape)
        elif len(self.shape) != gradient.dim():
            gradient = gradient.reshape(self.shape)
        self.gradient = gradient if self.gradient is None else self.gradient + gradient


class Requests:
    """The gradients to ask the backward op for, and where each of its results then goes."""

    def __init__(self, token_dim: int) -> None:
        self._token_dim = token_dim
        self._receivers: list[Coefficient[Variable]] = []
        self._products: list[tuple[Variable, Coefficient[Variable], Coefficient[Variable]]] = []

    def of_tensors(self, shape: Sequence[int], *given: Variable) -> Gradient | None:
        """For tensors that all have the same gradient, of this shape."""
        if not (wanted := [each for each in given if each.is_wanted]):
            return None
        return Gradient(self._number(Coefficient(tuple(wanted))), _dtype_for(wanted, shape))

    def of_coefficient(
        self, shape: Sequence[int], coefficient: Coefficient[Variable] | None
    ) -> Gradient | None:
        parts = [*tensors_of(coefficient)]
        if coefficient is None or not any(each.is_wanted for each in parts):
            return None
        number = self._number(coefficient)
        if all(map(self._is_shared_by_tokens, parts)):
            return Gradient(None, sums=number)
        return Gradient(number, torch.float32 if coefficient.tanh else _dtype_for(parts, shape))

    def of_norm(
        self, shape: Sequence[int], norm: Norm[Variable] | None
    ) -> NormBackward[Variable] | None:
        if norm is None:
            return None
        return NormBackward(
            norm, *(self.of_coefficient(shape, x) for x in (norm.weight, norm.bias))
        )

    def folded(
        self, norm: Norm[Variable], factor: Coefficient[Variable] | None
    ) -> tuple[Norm[Variable], Coefficient[Variable] | None]:
        """Moves a norm's weight into the factor behind it, so that one sum gives both gradients."""
        if not (norm.weight and factor) or norm.bias:
            return norm, factor
        parts = [*tensors_of((norm.weight, factor))]
        if not all(map(self._is_shared_by_tokens, parts)):
            return norm, factor
        value = _value_of(norm.weight) * _value_of(factor)
        product = Variable(value.shape, value.dtype, any(x.is_wanted for x in parts), value)
        self._products.append((product, norm.weight, factor))
        return replace(norm, weight=None), Coefficient((product,))

    def hand_out(self, results: Sequence[Tensor]) -> None:
        for receiver, result in zip(self._receivers, results, strict=True):
            _to_terms(receiver, result)
        for product, first, second in self._products:
            if product.gradient is not None:
                _to_terms(first, product.gradient * _value_of(second))
                _to_terms(second, product.gradient * _value_of(first))

    def _is_shared_by_tokens(self, x: Variable) -> bool:
        dim = self._token_dim
        return len(x.shape) < -dim or statically_known_true(x.shape[dim] == 1)

    def _number(self, receiver: Coefficient[Variable]) -> int:
        self._receivers.append(receiver)
        return len(self._receivers) - 1


def _dtype_for(parts: Sequence[Variable], shape: Sequence[int]) -> torch.dtype:
    """Their own, unless the gradient has yet to be summed or cast."""
    dtype = parts[0].dtype
    is_final = all(x.dtype == dtype and same_sizes(x.shape, shape) for x in parts)
    return dtype if is_final and dtype != torch.float64 else torch.float32


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    padded = (1,) * (len(second) - len(first)) + tuple(first)
    return all(statically_known_true(a == b) for a, b in zip(padded, second, strict=True))


def _to_terms(coefficient: Coefficient[Variable], gradient: Tensor) -> None:
    if coefficient.tanh:
        gradient = gradient * (1 - _value_of(coefficient).square())
    wanted = [x for x in coefficient.terms if isinstance(x, Variable) and x.is_wanted]
    whole = [x for x in wanted if same_sizes(x.shape, gradient.shape)]
    for term, own in zip(whole, _one_for_each(gradient, whole), strict=False):
        term.add(own)
    for each in coefficient.terms:
        if isinstance(each, Choice):
            mask: Any = each.mask.tensor
            each.chosen.add(torch.where(mask, gradient, 0))
            each.otherwise.add(torch.where(mask, 0, gradient))
        elif each not in whole:
            each.add(gradient)


def _one_for_each(gradient: Tensor, terms: Sequence[Variable]) -> Iterator[Tensor]:
    """Autograd copies a tensor that goes to two leaves, but keeps two views of it as they are."""
    yield gradient
    if not is_a_view(gradient) and all(len(x.shape) == gradient.dim() for x in terms):
        yield from itertools.repeat(gradient)
    yield gradient.clone()  # which Inductor drops, unless both leave the graph
    while True:
        yield gradient[None].sum(0)  # it could drop two clones, and return one tensor for both


def _value_of(coefficient: Coefficient[Variable]) -> Tensor:
    return reference.evaluate(with_tensors(coefficient))


def with_tensors(form: Any) -> Any:
    return map_tensors(form, lambda x, _: x.tensor if isinstance(x, Variable) else x)
