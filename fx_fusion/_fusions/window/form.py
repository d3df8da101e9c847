"""The forms of `fx_fusion::conv_window` and `fx_fusion::group_moments`.

Their tensors are `[images, frames, height, width, channels]`.
"""

from dataclasses import dataclass
from typing import Generic, Literal

import torch

from fx_fusion._ends.functions import FunctionName
from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._forms.form import Form, Input, KernelForm, T

LinkKind = Literal["plus", "minus", "times", "over"]
BorderKind = Literal["constant", "replicate", "reflect"]


@dataclass(frozen=True)
class PixelOp(Form, Generic[T]):
    """One operation of a chain. Each channel of `operand` serves `group` neighbouring ones."""

    kind: LinkKind
    operand: Coefficient[T]
    group: int = 1


@dataclass(frozen=True)
class Pixels(Form, Generic[T]):
    """`x` after a chain, such as its bias and a residual. With `kept`, that is also a result."""

    x: Input[T]
    chain: tuple[PixelOp[T], ...] = ()
    kept: torch.dtype | None = None


@dataclass(frozen=True)
class Frames(Form, Generic[T]):
    """`function(chain(norm(pixels)))`, where the norm is over the channels."""

    pixels: Pixels[T]
    norm: Norm[T] | None = None
    chain: tuple[PixelOp[T], ...] = ()
    function: FunctionName = "identity"


@dataclass(frozen=True)
class Border(Form):
    """Padding along one dimension, in the modes of `torch.nn.functional.pad`."""

    before: int = 0
    after: int = 0
    kind: BorderKind = "constant"


@dataclass(frozen=True)
class Window(KernelForm, Generic[T]):
    """Its pieces in `dtype`, one after the other in time, within a border for each dimension.

    Constant borders are `fill`. Behind the channels of each pixel come `zeros` more. The results
    are the window, and then the pixels of each piece that keeps them.
    """

    pieces: tuple[Frames[T], ...]
    dtype: torch.dtype
    borders: tuple[Border, ...] = (Border(), Border(), Border())
    fill: float = 0.0
    zeros: int = 0


@dataclass(frozen=True)
class Moments(KernelForm, Generic[T]):
    """Cuts each image's pixels into `runs` of one length, of which the last may be short or empty.

    The first result is `[images, groups, 3, runs]`: the count of the values in each run and group
    of channels, their mean, and the sum of their squared distances from it. Kept pixels follow.
    """

    pixels: Pixels[T]
    groups: int
    runs: int
