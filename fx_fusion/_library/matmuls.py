"""Ops that are a sum of matmuls. cuBLAS does the work, and accumulates in one buffer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fx_fusion._library.family import LIBRARY
from fx_fusion._torch.tensors import addmm_tanh_gelu


@dataclass(frozen=True)
class Term:
    """`alpha · x @ weight`. With a `first_row`, only as many rows as `x` has columns are read."""

    x: Any
    weight: Any
    alpha: float = 1
    first_row: Any = None


@dataclass(frozen=True)
class Sum:
    """`addend`, if any, and the terms in order. The tanh GELU is the last one's epilogue.

    It holds real tensors, or Inductor's buffers.
    """

    addend: Any
    terms: Sequence[Term]
    gelu: bool = False

    def steps(self, *, rounds_terms: bool = False) -> Iterator[tuple[Term, float, bool]]:
        """Each term, the beta of what is there before it, and whether the GELU follows.

        With a beta of exactly 1, cuBLAS rounds a 16-bit product before it adds it. The next float32
        prevents that, and is too near to change a 16-bit number. An epilogue rounds once anyway.
        """
        beta = 0.0 if self.addend is None else 1.0
        for left, term in enumerate(self.terms, 1 - len(self.terms)):
            is_last_with_gelu = self.gelu and left == 0
            yield term, int(beta) if is_last_with_gelu else beta, is_last_with_gelu
            beta = 1 + 2**-23 if term.x.dtype.itemsize == 2 and not rounds_terms else 1


# Each op as a sum of its arguments, or None where it is not one.
SUMS: dict[Any, Callable[..., Sum | None]] = {}


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    as_sum: Callable[..., Sum | None] | None = None,
) -> Any:
    """An op that takes any strides. With `as_sum`, generated code calls the library itself."""
    name = LIBRARY.define(schema, tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CPU")
    LIBRARY.impl(name, run, "CUDA")
    torch.library.register_fake(f"fx_fusion::{name}", fake, lib=LIBRARY)
    op = getattr(torch.ops.fx_fusion, name).default
    if as_sum:
        SUMS[op] = as_sum
    return op


def result_for(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[1])


def compute(total: Sum, out: Tensor | None = None) -> Tensor:
    """Autocast leaves a call with `out` alone."""
    out = result_for(total.terms[0].x, total.terms[0].weight) if out is None else out
    start = out if total.addend is None else total.addend
    for term, beta, gelu in total.steps():
        x, rows = term.x, term.weight
        rows = rows if term.first_row is None else rows.narrow(0, term.first_row, x.shape[1])
        has_epilogue = gelu and out.is_cuda and x.shape[1] > 0  # or torch would leave it out
        add: Any = addmm_tanh_gelu if has_epilogue else torch.addmm
        add(start, x, rows, beta=beta, alpha=term.alpha, out=out)
        if gelu and not has_epilogue:
            torch.ops.aten.gelu_(out, approximate="tanh")
        start = out
    return out
