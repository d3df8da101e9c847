"""`fx_fusion::linear_sum`: `addend + Σ alpha · x @ weight` in this order, then any tanh GELU."""

from typing import Any

from torch import Tensor

from fx_fusion._library.family import TWINS
from fx_fusion._library.matmuls import Sum, Term, compute, define, result_for

_TERMS = "Tensor[] xs, Tensor[] weights, float[] alphas, bool gelu"


def _as_sum(addend: Any, xs: Any, weights: Any, alphas: Any, gelu: bool) -> Sum:
    return Sum(addend, [Term(*each) for each in zip(xs, weights, alphas, strict=True)], gelu)


def _run_in_place(addend: Tensor, *terms: Any) -> None:
    compute(_as_sum(addend, *terms), out=addend)


linear_sum = define(
    f"linear_sum(Tensor? addend, {_TERMS}) -> Tensor",
    lambda *arguments: compute(_as_sum(*arguments)),
    lambda addend, xs, weights, *_: result_for(xs[0], weights[0]),
    _as_sum,
)
TWINS[linear_sum] = define(
    f"linear_sum_(Tensor(a!) addend, {_TERMS}) -> ()", _run_in_place, lambda *_: None, _as_sum
)
