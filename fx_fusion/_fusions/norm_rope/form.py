"""The forms of `fx_fusion::norm_rope` and of its backward."""

from dataclasses import dataclass
from typing import ClassVar, Generic

import torch

from fx_fusion._forms.common import Norm, Source
from fx_fusion._forms.form import Form, Input, KernelForm, Stream, T, Table
from fx_fusion._forms.gradient import Backward, Gradient, NormBackward


@dataclass(frozen=True)
class Rotation(Form, Generic[T]):
    """A 2×2 matrix applied to each pair `(a, b)` of the leading channels.

        a' = signs[0] · cos[..., 0] · a + signs[1] · sin[..., 0] · b
        b' = signs[2] · sin[..., 1] · a + signs[3] · cos[..., 1] · b

    The tables are `[..., pairs, 2]`, or `[..., pairs, 1]` where both results read one value. They
    may hold anything: the names only say where the cosine and sine of a true rotation would be.
    """

    cos: Table[T]
    sin: Table[T]
    interleaved: bool
    signs: tuple[int, ...] = (1, -1, 1, 1)


@dataclass(frozen=True)
class Heads(Form, Generic[T]):
    """Normalises and then rotates `x`, which is `[batch, tokens, heads, channels]`."""

    x: Input[T]
    norm: Norm[T] | None = None
    rotation: Rotation[T] | None = None
    rotate_first: bool = False
    source: Source[T] | None = None


@dataclass(frozen=True)
class Joined(Form, Generic[T]):
    """One result of `norm_rope`: its pieces, concatenated along the tokens."""

    pieces: tuple[Heads[T], ...]
    dtype: torch.dtype
    heads_first: bool = False  # the order in memory; the shape stays as it is


@dataclass(frozen=True)
class NormRope(KernelForm, Generic[T]):
    results: tuple[Joined[T], ...]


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
class NormRopeBackward(Backward, Generic[T]):
    token_dim: ClassVar[int] = -3

    pieces: tuple[HeadsBackward[T], ...]
    run: int = 1  # the tokens in a run
