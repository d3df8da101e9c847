"""The form of `fx_fusion::adaln`."""

from dataclasses import dataclass
from typing import Generic

import torch

from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._forms.form import Form, Input, Stream, T


@dataclass(frozen=True)
class Addend(Form, Generic[T]):
    """`product(gates) · branch`, the part of an earlier sum that was not stored."""

    branch: Stream[T]
    gates: tuple[Coefficient[T], ...] = ()


@dataclass(frozen=True)
class Residual(Form, Generic[T]):
    """`base + sum(earlier) + product(gates) · norm(x)`, clamped to `±limit`."""

    base: Stream[T]
    gates: tuple[Coefficient[T], ...] = ()
    norm: Norm[T] | None = None
    limit: float | None = None
    earlier: tuple[Addend[T], ...] = ()


@dataclass(frozen=True)
class Modulation(Form, Generic[T]):
    """`· scale + shift`. The 1 of `1 + scale` is the coefficient's constant."""

    scale: Coefficient[T] | None = None
    shift: Coefficient[T] | None = None


@dataclass(frozen=True)
class Rows(Form, Generic[T]):
    """Adds the residual to `x`, normalises the sum, and modulates that once for each result."""

    x: Input[T]
    norm: Norm[T]
    modulations: tuple[Modulation[T], ...]
    residual: Residual[T] | None = None


@dataclass(frozen=True)
class AdaLN(Form, Generic[T]):
    """The results of its pieces, concatenated along the last dimension but one.

    With a `residual_dtype` the sum is the first result, and the norm reads it as stored.
    """

    pieces: tuple[Rows[T], ...]
    dtypes: tuple[torch.dtype, ...]
    residual_dtype: torch.dtype | None = None
