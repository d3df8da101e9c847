"""The forms of `fx_fusion::adaln` and of its backward."""

from dataclasses import dataclass, replace
from typing import Any, Generic

import torch

from fx_fusion._forms.common import Coefficient, Norm, Source
from fx_fusion._forms.form import Form, Input, KernelForm, Stream, T
from fx_fusion._forms.gradient import Backward, Gradient, NormBackward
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
class AdaLN(KernelForm, Generic[T]):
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

    def stored_as(self, number: int, dtype: torch.dtype) -> Any:
        if self.sinks or (output := self.outputs[number]).kind != "value":
            return None
        dtypes = (dtype if at == output.value else own for at, own in enumerate(self.dtypes))
        return replace(self, dtypes=tuple(dtypes))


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
class AdaLNBackward(Backward, Generic[T]):
    pieces: tuple[RowsBackward[T], ...]
    run: int = 1  # the tokens in a run

    @property
    def streams(self) -> dict[Any, T | None]:
        return {x.total_gradient.result: x.passed for x in self.pieces if x.total_gradient}

    def with_addend(self, number: int, addend: T) -> Any:
        """With a branch, what is passed would reach that too."""
        for piece in self.pieces:
            is_its_own = piece.total_gradient and piece.total_gradient.result == number
            if is_its_own and not (piece.passed or piece.branch):
                pieces = (replace(x, passed=addend) if x is piece else x for x in self.pieces)
                return replace(self, pieces=tuple(pieces))
        return None
