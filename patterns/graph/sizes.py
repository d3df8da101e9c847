"""Arithmetic on sizes that may be symbolic. A comparison is true only if it is proved."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import sympy
import torch
from torch.fx import Node

from fx_fusion._torch.graphs import (
    example_sizes,
    expression,
    holds_statically,
    without_floors_of_one,
)

# An int, or an expanded sympy expression. Unlike SymInts, these compare without adding guards.
Size: TypeAlias = Any

R = TypeVar("R")
_remembered: ContextVar[dict[Any, Any] | None] = ContextVar("remembered", default=None)
_assumed: ContextVar[dict[Size, Size] | None] = ContextVar("assumed", default=None)


def as_size(value: Any) -> Size:
    """From an int, a SymInt, a node that holds one, or a sympy expression."""
    if type(value) is int:  # nearly always, and this is the finders' busiest function
        return value
    if isinstance(value, Node):
        value = value.meta["val"]
    if isinstance(value, torch.SymInt):
        value = expression(value)
    if isinstance(value, int):
        return value
    return _expanded(value.xreplace(assumed) if (assumed := _assumed.get()) else value)


def as_stride(value: Any) -> Size:
    """torch writes `Max(1, n)` for a size that may be 0. An empty tensor's strides mean nothing."""
    size = as_size(value)
    return size if isinstance(size, int) else as_size(without_floors_of_one(size))


def all_strides(x: torch.Tensor) -> list[Size]:
    return list(map(as_stride, x.stride()))


def strides_that_matter(x: torch.Tensor) -> list[Size]:
    """Those of the dimensions that are not of size one."""
    return [as_stride(x.stride(dim)) for dim in range(x.dim()) if as_size(x.shape[dim]) != 1]


@contextlib.contextmanager
def assuming(symbols: Iterable[Size]) -> Iterator[None]:
    """Reads these symbols as their values in the call being compiled, and adds no guard.

    The graph must not change meanwhile, as its sizes are remembered.
    """
    assumed = _assumed.set({symbol: example_sizes()[symbol] for symbol in symbols})
    remembered = _remembered.set({})
    try:
        yield
    finally:
        _assumed.reset(assumed)
        _remembered.reset(remembered)


def remembered(question: Callable[[Node], R]) -> Callable[[Node], R]:
    """Within `assuming`, asks only once for each node."""

    @functools.wraps(question)
    def ask(node: Node) -> R:
        if (answers := _remembered.get()) is None:
            return question(node)
        if (answer := answers.get(key := (question, node))) is None:
            answer = answers[key] = question(node)
        return answer

    return ask


def times(first: Size, second: Size) -> Size:
    return as_size(first * second)


def product(sizes: Iterable[Size]) -> Size:
    return as_size(math.prod(sizes))


def at_most(small: Size, large: Size) -> bool:
    gap = as_size(large - small)
    if isinstance(gap, int):
        return gap >= 0
    return bool(gap.is_nonnegative) or holds_statically(sympy.Ge(gap, 0))


def split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Some `(q, r)` with `size == q · divisor + r`. The caller proves the range of `r`."""
    if isinstance(size, int):
        return divmod(size, divisor) if isinstance(divisor, int) else (0, size)
    return _split_symbolic(size, divisor)


def quotient(size: Size, divisor: Size) -> Size | None:
    whole, rest = split(size, divisor)
    return whole if rest == 0 else None


@functools.lru_cache(maxsize=16384)
def _expanded(value: sympy.Expr) -> Size:
    value = sympy.expand(value)
    return int(value) if value.is_Integer else value


@functools.lru_cache(maxsize=16384)
def _split_symbolic(size: sympy.Expr, divisor: Size) -> tuple[Size, Size]:
    if isinstance(divisor, int):
        terms = size.as_coefficients_dict().items()
        whole = as_size(sum(term * (count // divisor) for term, count in terms))
    else:
        numerator, denominator = sympy.cancel(size / divisor).as_numer_denom()
        whole = as_size(numerator) if denominator == 1 else 0
    return whole, as_size(size - whole * divisor)
