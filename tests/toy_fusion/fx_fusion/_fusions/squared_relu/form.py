"""The forms of `fx_fusion::squared_relu` and of its backward."""

from dataclasses import dataclass
from typing import Generic

from fx_fusion._forms.form import Form, Input, KernelForm, Stream, T
from fx_fusion._forms.gradient import Backward, Gradient


@dataclass(frozen=True)
class SquaredRelu(KernelForm, Generic[T]):
    """`x` is `[batch, tokens, channels]`."""

    x: Input[T]


@dataclass(frozen=True)
class SquareBackward(Form, Generic[T]):
    gradient: Input[T]
    x_gradient: Gradient | None
    x: Stream[T]


@dataclass(frozen=True)
class SquaredReluBackward(Backward, Generic[T]):
    pieces: tuple[SquareBackward[T], ...]
    run: int = 1
