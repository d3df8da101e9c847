"""The form of `fx_fusion::activation`."""

from dataclasses import dataclass
from typing import Generic, Literal

import torch

from fx_fusion._forms.common import Source
from fx_fusion._forms.form import Form, Input, Stream, T
from fx_fusion._forms.sink import Sink, Stored, outputs_of

Function = Literal["identity", "gelu_tanh", "gelu", "silu"]


@dataclass(frozen=True)
class Columns(Form, Generic[T]):
    """`function(x)`, or `function(x) · other`."""

    x: Input[T]
    function: Function = "identity"
    other: Stream[T | None] = None
    source: Source[T] | None = None
    other_source: Source[T] | None = None


@dataclass(frozen=True)
class Activation(Form, Generic[T]):
    """Its pieces in `dtype`, concatenated along the channels. The sink takes the whole of that."""

    pieces: tuple[Columns[T], ...]
    dtype: torch.dtype
    sink: Sink[T] | None = None

    @property
    def outputs(self) -> list[Stored]:
        """The op's results, in order."""
        return outputs_of([(self.dtype, self.sink)])
