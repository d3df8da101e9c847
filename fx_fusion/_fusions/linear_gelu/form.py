"""The form of `fx_fusion::activation_backward`."""

from dataclasses import dataclass
from typing import Generic

from fx_fusion._ends.functions import FunctionName
from fx_fusion._forms.form import Form, Input, Stream, T
from fx_fusion._forms.gradient import Backward, Gradient


@dataclass(frozen=True)
class ColumnsBackward(Form, Generic[T]):
    """The backward of `function(x)`."""

    gradient: Input[T]
    x_gradient: Gradient
    x: Stream[T]
    function: FunctionName


@dataclass(frozen=True)
class ActivationBackward(Backward, Generic[T]):
    pieces: tuple[ColumnsBackward[T], ...]
    run: int = 1  # the tokens in a run
