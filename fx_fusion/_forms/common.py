"""The parts that several ops' forms have."""

from dataclasses import dataclass
from typing import Generic, Literal

from fx_fusion._forms.form import Form, T, Term

NormKind = Literal["rms", "layer", "l2"]


@dataclass(frozen=True)
class Choice(Form, Generic[T]):
    """`where(mask, chosen, otherwise)`, with one mask value for a whole row."""

    mask: T
    chosen: Term[T]
    otherwise: Term[T]


@dataclass(frozen=True)
class Coefficient(Form, Generic[T]):
    """`constant + sum(terms)`, or the tanh of that."""

    terms: Term[tuple[T | Choice[T], ...]]
    constant: float = 0.0
    tanh: bool = False


@dataclass(frozen=True)
class Blend(Form, Generic[T]):
    """The mean of a tensor and `other`, with the weights `exp(own_log)` and `exp(other_log)`.

    Each column of a log serves an equal run of channels. Where `other_log` is −∞, `other` may hold
    anything.
    """

    other: T
    own_log: T
    other_log: T


@dataclass(frozen=True)
class Source(Form, Generic[T]):
    """Reads the tensor beside it, which may be int32, as `blend(it) · product(scales) + bias`."""

    scales: tuple[Coefficient[T], ...] = ()
    bias: Coefficient[T] | None = None
    blend: Blend[T] | None = None


@dataclass(frozen=True)
class Norm(Form, Generic[T]):
    """`gain · normalised(x) · weight + bias`, over the last dimension or the last two.

    rms:    x / sqrt(mean(x²) + eps)
    layer:  rms of x − mean(x)
    l2:     x / max(sqrt(sum(x²)), eps)
    """

    kind: NormKind
    eps: float | T
    weight: Coefficient[T] | None = None
    bias: Coefficient[T] | None = None
    across_heads: bool = False
    gain: float = 1.0
