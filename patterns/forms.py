"""The normal forms: the maths of a site as plain data.

Each form is generic in what stands for a tensor. The recogniser fills it with elements of graph
nodes, the rewrite with view nodes, and an op with real tensors. Every operand broadcasts against
the form's `x`.

Exported programs store these class and field names. Add fields with defaults; never rename one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, TypeVar

import torch

T = TypeVar("T")
NormKind = Literal["rms", "layer", "l2"]
ACTIVATION_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Form:
    """The base of all forms. A field that is no form, tuple or plain value is a tensor."""


@dataclass(frozen=True)
class Choice(Form, Generic[T]):
    """`where(mask, chosen, otherwise)`, with one mask value for a whole row."""

    mask: T
    chosen: T
    otherwise: T


@dataclass(frozen=True)
class Coefficient(Form, Generic[T]):
    """`constant + sum(terms)`, or the tanh of that."""

    terms: tuple[T | Choice[T], ...]
    constant: float = 0.0
    tanh: bool = False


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


@dataclass(frozen=True)
class Rotation(Form, Generic[T]):
    """A 2×2 matrix applied to each pair `(a, b)` of the leading channels.

        a' = signs[0] · cos[..., 0] · a + signs[1] · sin[..., 0] · b
        b' = signs[2] · sin[..., 1] · a + signs[3] · cos[..., 1] · b

    The tables are `[..., pairs, 2]`, or `[..., pairs, 1]` where both results read one value. They
    may hold anything: the names only say where the cosine and sine of a true rotation would be.
    """

    cos: T
    sin: T
    interleaved: bool
    signs: tuple[int, ...] = (1, -1, 1, 1)


@dataclass(frozen=True)
class Heads(Form, Generic[T]):
    """Normalises and then rotates `x`, which is `[batch, tokens, heads, channels]`."""

    x: T
    norm: Norm[T] | None = None
    rotation: Rotation[T] | None = None
    rotate_first: bool = False


@dataclass(frozen=True)
class Joined(Form, Generic[T]):
    """One result of `norm_rope`: its pieces, concatenated along the tokens."""

    pieces: tuple[Heads[T], ...]
    dtype: torch.dtype
    heads_first: bool = False  # the order in memory; the shape stays as it is


@dataclass(frozen=True)
class NormRope(Form, Generic[T]):
    results: tuple[Joined[T], ...]


@dataclass(frozen=True)
class Addend(Form, Generic[T]):
    """`product(gates) · branch`, the part of an earlier sum that was not stored."""

    branch: T
    gates: tuple[Coefficient[T], ...] = ()


@dataclass(frozen=True)
class Residual(Form, Generic[T]):
    """`base + sum(earlier) + product(gates) · norm(x)`, clamped to `±limit`."""

    base: T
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

    x: T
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


_PLAIN = (bool, int, float, str, torch.dtype, type(None))


def map_tensors(form: Any, convert: Callable[[Any, str], Any], field: str = "") -> Any:
    """A copy of `form` with `convert(tensor, field name)` in place of each tensor."""
    if isinstance(form, tuple):
        return tuple(map_tensors(each, convert, field) for each in form)
    if isinstance(form, Form):
        values = {name: map_tensors(value, convert, name) for name, value in vars(form).items()}
        return replace(form, **values)  # type: ignore[type-var]
    return form if isinstance(form, _PLAIN) else convert(form, field)


def tensors_of(form: Any, field: str = "") -> Iterator[tuple[Any, str]]:
    """Each tensor of `form`, with the name of its field."""
    if isinstance(form, tuple):
        for each in form:
            yield from tensors_of(each, field)
    elif isinstance(form, Form):
        for name, value in vars(form).items():
            yield from tensors_of(value, name)
    elif not isinstance(form, _PLAIN):
        yield form, field
