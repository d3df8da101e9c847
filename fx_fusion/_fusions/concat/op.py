"""`fx_fusion::linear_cat` and `fx_fusion::joined_rows`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fx_fusion._library.matmuls import Sum, Term, compute, define, result_for


def _as_sum(bias: Any, parts: Any, weight: Any) -> Sum | None:
    if weight.dtype == torch.float16:  # where a partial sum could overflow
        return None
    starts = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    terms = [
        Term(part, weight, first_row=start) for part, start in zip(parts, starts, strict=False)
    ]
    if all(getattr(part.shape[1], "is_number", True) for part in parts):
        # Each partial sum is rounded, so the narrowest part, whose sum is the smallest, goes first.
        terms.sort(key=lambda each: each.x.shape[1])
    return Sum(bias, terms)


def _run(bias: Tensor | None, parts: list[Tensor], weight: Tensor) -> Tensor:
    return compute(_as_sum(bias, parts, weight) or Sum(bias, [Term(torch.cat(parts, 1), weight)]))


# `cat(parts, 1) @ weight + bias`, without the concatenation.
linear_cat = define(
    "linear_cat(Tensor? bias, Tensor[] parts, Tensor weight) -> Tensor",
    _run,
    lambda bias, parts, weight: result_for(parts[0], weight),
    _as_sum,
)

# `cat(matmuls)`, for which Inductor has each matmul write its own rows.
joined_rows = define("joined_rows(Tensor[] matmuls) -> Tensor", torch.cat, torch.cat)
