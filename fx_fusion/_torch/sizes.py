"""Symbolic sizes as the Python calls that compute them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions

_CALLS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    **dict.fromkeys((sympy.Pow, functions.PowByNatural, functions.FloatPow), operator.pow),
    **dict.fromkeys((functions.FloorDiv, functions.CleanDiv), operator.floordiv),
    **dict.fromkeys((functions.IntTrueDiv, functions.FloatTrueDiv), operator.truediv),
    **dict.fromkeys((sympy.Mod, functions.Mod, functions.PythonMod), operator.mod),
    **dict.fromkeys((sympy.Min, functions.Min), torch.sym_min),
    **dict.fromkeys((sympy.Max, functions.Max), torch.sym_max),
    functions.ToFloat: torch.sym_float,
    functions.TruncToInt: math.trunc,
    functions.FloorToInt: math.floor,
    functions.CeilToInt: math.ceil,
    functions.RoundToInt: round,
    functions.OpaqueUnaryFn_sqrt: torch._sym_sqrt,  # type: ignore[attr-defined]
    functions.OpaqueUnaryFn_log2: torch._sym_log2,  # type: ignore[attr-defined]
}


def compute(size: sympy.Expr, call: Callable[..., Any]) -> Any:
    """`size`, by `call(function, *parts)` on the parts of its root."""
    if size.is_Number:
        return int(size) if size.is_Integer else float(size)
    step = functools.partial(call, _CALLS[size.func])
    return step(*size.args) if len(size.args) == 1 else functools.reduce(step, size.args)


def floor_quotient(size: Any, divisor: int) -> sympy.Expr:
    """As torch writes `size // divisor`."""
    return functions.FloorDiv(sympy.sympify(size), sympy.Integer(divisor))


def are_computable(arguments: Any, has_source: Callable[[sympy.Symbol], bool]) -> bool:
    """Whether `compute` can take each size among them down to symbols that have a source."""
    sizes = (each for each in tree_leaves(arguments) if isinstance(each, sympy.Expr))
    return all(
        has_source(part) if part.is_Symbol else part.func in _CALLS or _is_number(part)
        for size in sizes
        for part in sympy.preorder_traversal(size)
    )


def _is_number(part: sympy.Expr) -> bool:
    """A fraction would make a float of what is to be an int."""
    return bool(part.is_Integer or part.is_Float)
