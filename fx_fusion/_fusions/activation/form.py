"""The form of `fx_fusion::activation`."""

from dataclasses import dataclass
from typing import Generic

import torch

from fx_fusion._ends.functions import FunctionName
from fx_fusion._forms.common import Source
from fx_fusion._forms.form import Form, Input, KernelForm, Stream, T
from fx_fusion._forms.sink import Sink, Stored, outputs_of


@dataclass(frozen=True)
class Columns(Form, Generic[T]):
    """`function(x)`, or `function(x) · other`."""

    x: Input[T]
    function: FunctionName = "identity"
    other: Stream[T | None] = None
    source: Source[T] | None = None
    other_source: Source[T] | None = None


@dataclass(frozen=True)
class Activation(KernelForm, Generic[T]):
    """Its pieces in `dtype`, concatenated along the channels. The sink takes the whole of that."""

    pieces: tuple[Columns[T], ...]
    dtype: torch.dtype
    sink: Sink[T] | None = None

    @property
    def outputs(self) -> list[Stored]:
        """The op's results, in order."""
        return outputs_of([(self.dtype, self.sink)])
