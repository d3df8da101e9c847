"""The form of `fx_fusion::adaln`."""

from dataclasses import dataclass
from typing import Generic

import torch

from fx_fusion._forms.common import Coefficient, Norm, Source
from fx_fusion._forms.form import Form, Input, Stream, T
from fx_fusion._forms.sink import Sink, Stored, outputs_of


@dataclass(frozen=True)
class Addend(Form, Generic[T]):
    """`product(gates) · branch`, the part of an earlier sum that was not stored."""

    branch: Stream[T]
    gates: tuple[Coefficient[T], ...] = ()
    source: Source[T] | None = None


@dataclass(frozen=True)
class Residual(Form, Generic[T]):
    """`base + sum(earlier) + product(gates) · norm(x)`, clamped to `±limit`."""

    base: Stream[T]
    gates: tuple[Coefficient[T], ...] = ()
    norm: Norm[T] | None = None
    limit: float | None = None
    earlier: tuple[Addend[T], ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether it is `base + gate · norm(x)` at most, which the backward kernel takes."""
        return len(self.gates) <= 1 and self.limit is None and not self.earlier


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
    source: Source[T] | None = None


@dataclass(frozen=True)
class AdaLN(Form, Generic[T]):
    """The results of its pieces, concatenated along the last dimension but one.

    With a `residual_dtype` the sum is the first result, and the norm reads it as stored. `sinks` is
    empty, or has an entry for each of `dtypes`. With `may_save_bases`, the backward may read the
    residuals' bases again, which eager's would not.
    """

    pieces: tuple[Rows[T], ...]
    dtypes: tuple[torch.dtype, ...]
    residual_dtype: torch.dtype | None = None
    sinks: tuple[Sink[T] | None, ...] = ()
    may_save_bases: bool = False

    @property
    def values(self) -> list[tuple[torch.dtype, Sink[T] | None]]:
        """The dtype and the sink of each modulation."""
        return list(zip(self.dtypes, self.sinks or (None,) * len(self.dtypes), strict=True))

    @property
    def outputs(self) -> list[Stored]:
        """The op's results, in order."""
        stored = [Stored("sum", self.residual_dtype)] if self.residual_dtype else []
        return stored + outputs_of(self.values)
