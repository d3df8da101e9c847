"""The forms of the backward ops, and of `fx_fusion::sum_runs`.

A backward op's inputs are the gradients of the forward's results. It names only those tensors of
the forward that it reads, so that no other has to be saved.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal

import torch

from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._forms.form import Form, Input, Stream, T, fields_of
from fx_fusion._forms.norm_rope import Rotation

Gelu = Literal["gelu_tanh", "gelu"]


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


@dataclass(frozen=True)
class HeadsBackward(Form, Generic[T]):
    """The backward of `Heads`. `x` is there if and only if `norm` is."""

    gradient: Input[T]
    x_gradient: Gradient | None
    x: Stream[T | None] = None
    norm: NormBackward[T] | None = None
    rotation: Rotation[T] | None = None
    rotate_first: bool = False


@dataclass(frozen=True)
class NormRopeBackward(Form, Generic[T]):
    pieces: tuple[HeadsBackward[T], ...]
    run: int = 1  # the tokens in a run


@dataclass(frozen=True)
class ModulationBackward(Form, Generic[T]):
    gradient: Input[T]
    scale: Coefficient[T] | None = None
    scale_gradient: Gradient | None = None
    shift_gradient: Gradient | None = None


@dataclass(frozen=True)
class BranchBackward(Form, Generic[T]):
    """The backward of the addend `gate · norm(x)`. `x` is there for `norm` and `gate_gradient`."""

    x_gradient: Gradient | None
    x: Stream[T | None] = None
    norm: NormBackward[T] | None = None
    gate: Coefficient[T] | None = None
    gate_gradient: Gradient | None = None


@dataclass(frozen=True)
class RowsBackward(Form, Generic[T]):
    """The backward of `Rows`, whose norm read `total`, or with `adds_branch` that plus the branch.

    `passed` is the gradient that reached `total` as a result. `total_gradient` adds what comes
    through the norm, and so is also the gradient of the residual's base.
    """

    modulations: tuple[ModulationBackward[T], ...]
    total_gradient: Gradient | None
    total: Stream[T | None] = None
    norm: NormBackward[T] | None = None
    passed: Input[T | None] = None
    branch: BranchBackward[T] | None = None
    adds_branch: bool = False


@dataclass(frozen=True)
class AdaLNBackward(Form, Generic[T]):
    pieces: tuple[RowsBackward[T], ...]
    run: int = 1  # the tokens in a run


@dataclass(frozen=True)
class ColumnsBackward(Form, Generic[T]):
    """The backward of `function(x)`."""

    gradient: Input[T]
    x_gradient: Gradient
    x: Stream[T]
    function: Gelu


@dataclass(frozen=True)
class ActivationBackward(Form, Generic[T]):
    pieces: tuple[ColumnsBackward[T], ...]
    run: int = 1  # the tokens in a run


@dataclass(frozen=True)
class Runs(Form, Generic[T]):
    """`x`, of `[groups, runs, columns]`, summed to `[groups, columns]`."""

    x: Input[T]
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class SumRuns(Form, Generic[T]):
    pieces: tuple[Runs[T], ...]


def gradients_of(form: Any) -> Iterator[Gradient]:
    if isinstance(form, Gradient):
        yield form
    elif isinstance(form, tuple):
        for each in form:
            yield from gradients_of(each)
    elif isinstance(form, Form):
        yield from gradients_of(tuple(getattr(form, field.name) for field in fields_of(form)))


def map_gradients(form: Any, convert: Callable[[Gradient], Gradient]) -> Any:
    if isinstance(form, Gradient):
        return convert(form)
    if isinstance(form, tuple):
        return tuple(map_gradients(each, convert) for each in form)
    if isinstance(form, Form):
        return type(form)(*(map_gradients(getattr(form, f.name), convert) for f in fields_of(form)))
    return form
