"""What the forms of the backward ops share, and the form of `fx_fusion::sum_runs`.

A backward op's inputs are the gradients of the forward's results. It names only those tensors of
the forward that it reads, so that no other has to be saved.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic

import torch

from fx_fusion._forms.common import Norm
from fx_fusion._forms.form import Form, Input, KernelForm, T, fields_of


@dataclass(frozen=True)
class Gradient(Form):
    """Asks for a gradient as the op's results of these numbers.

    `result` has the shape of the piece, and `dtype`. `sums` has a float32 row for each run of
    tokens, and at least two. Of `n` runs, each has every `n`th token.
    """

    result: int | None
    dtype: torch.dtype = torch.float32
    sums: int | None = None


@dataclass(frozen=True)
class NormBackward(Form, Generic[T]):
    norm: Norm[T]
    weight_gradient: Gradient | None = None
    bias_gradient: Gradient | None = None


class Backward(KernelForm, stored=False):
    """A backward op's form has `pieces`, and the number of tokens in a `run`."""

    token_dim: ClassVar[int] = -2

    @property
    def streams(self) -> Mapping[int, Any]:
        """The results that are a residual stream's gradient, each with its addend or None."""
        return {}

    def with_addend(self, number: int, addend: Any) -> Any:
        """The form that adds a tensor to one of its `streams`, or None."""
        return None

    def stored_as(self, number: int, dtype: torch.dtype) -> Any:
        found = self._asking_for(number)
        return found and _with_gradient(self, found, replace(found, dtype=dtype))

    def with_sums(self, number: int) -> Any:
        """The form with a last result that has the sums of this one, or None."""
        found, count = self._asking_for(number), len(self.numbers)
        if found is None or found.sums is not None:
            return None
        return _with_gradient(self, found, replace(found, sums=count))

    @property
    def numbers(self) -> list[int]:
        """Those of the results that it asks for."""
        asked = (number for each in gradients_of(self) for number in (each.result, each.sums))
        return sorted(number for number in asked if number is not None)

    def _asking_for(self, number: int) -> Gradient | None:
        return next((each for each in gradients_of(self) if each.result == number), None)


@dataclass(frozen=True)
class Runs(Form, Generic[T]):
    """`x`, of `[groups, runs, columns]`, summed to `[groups, columns]`."""

    x: Input[T]
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class SumRuns(KernelForm, Generic[T]):
    pieces: tuple[Runs[T], ...]


def gradients_of(form: Any) -> Iterator[Gradient]:
    if isinstance(form, Gradient):
        yield form
    elif isinstance(form, tuple):
        for each in form:
            yield from gradients_of(each)
    elif isinstance(form, Form):
        yield from gradients_of(tuple(getattr(form, field.name) for field in fields_of(form)))


def _with_gradient(form: Any, old: Gradient, new: Gradient) -> Any:
    if isinstance(form, Gradient):
        return new if form == old else form
    if isinstance(form, tuple):
        return tuple(_with_gradient(each, old, new) for each in form)
    if isinstance(form, Form):
        parts = (getattr(form, field.name) for field in fields_of(form))
        return type(form)(*(_with_gradient(each, old, new) for each in parts))
    return form
