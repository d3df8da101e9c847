"""Makes a forward op differentiable, by a call of its backward op and some small sums."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_fusion._forms import (
    Choice,
    Coefficient,
    Gradient,
    Norm,
    NormBackward,
    Role,
    Runs,
    SumRuns,
    codec,
    gradients_of,
    map_tensors,
    tensors_of,
)
from fx_fusion._library import reference
from fx_fusion._library.backward import sum_runs
from fx_fusion._library.family import LIBRARY, OPS, F
from fx_fusion._torch import below_autograd

# Each run writes a float32 row for each sum. Longer runs write less, but leave a GPU fewer blocks.
_RUNS = (4, 8, 16, 32)
_FEWEST_RUNS = 256
_SYMBOLIC_RUN = 16


@dataclass(eq=False)
class Variable:
    """One of a forward op's tensors. In the backward, `tensor` is None unless it was saved."""

    shape: torch.Size
    dtype: torch.dtype
    is_wanted: bool
    tensor: Tensor | None
    gradient: Tensor | None = None

    def add(self, gradient: Tensor) -> None:
        if not self.is_wanted:
            return
        # Inductor would make a pass of a sum over dimensions of one.
        is_whole = same_sizes(self.shape, gradient.shape)
        gradient = gradient.reshape(self.shape) if is_whole else gradient.sum_to_size(self.shape)
        self.gradient = gradient if self.gradient is None else self.gradient + gradient


class Requests:
    """The gradients to ask the backward op for, and where each of its results then goes."""

    def __init__(self, token_dim: int) -> None:
        self._token_dim = token_dim
        self.receivers: list[Coefficient[Variable]] = []

    def of_tensors(self, shape: Sequence[int], *given: Variable) -> Gradient | None:
        """For tensors that all have the same gradient, of this shape."""
        if not (wanted := [each for each in given if each.is_wanted]):
            return None
        return Gradient(self._number(Coefficient(tuple(wanted))), _dtype_for(wanted, shape))

    def of_coefficient(
        self, shape: Sequence[int], coefficient: Coefficient[Variable] | None
    ) -> Gradient | None:
        parts = [*tensors_of(coefficient)]
        if coefficient is None or not any(each.is_wanted for each in parts):
            return None
        number = self._number(coefficient)
        if all(map(self._is_shared_by_tokens, parts)):
            return Gradient(None, sums=number)
        return Gradient(number, torch.float32 if coefficient.tanh else _dtype_for(parts, shape))

    def of_norm(
        self, shape: Sequence[int], norm: Norm[Variable] | None
    ) -> NormBackward[Variable] | None:
        if norm is None:
            return None
        return NormBackward(
            norm, *(self.of_coefficient(shape, x) for x in (norm.weight, norm.bias))
        )

    def _is_shared_by_tokens(self, x: Variable) -> bool:
        dim = self._token_dim
        return len(x.shape) < -dim or statically_known_true(x.shape[dim] == 1)

    def _number(self, receiver: Coefficient[Variable]) -> int:
        self.receivers.append(receiver)
        return len(self.receivers) - 1


def _dtype_for(parts: Sequence[Variable], shape: Sequence[int]) -> torch.dtype:
    """Their own, unless the gradient has yet to be summed or cast."""
    dtype = parts[0].dtype
    is_final = all(x.dtype == dtype and same_sizes(x.shape, shape) for x in parts)
    return dtype if is_final and dtype != torch.float64 else torch.float32


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    padded = (1,) * (len(second) - len(first)) + tuple(first)
    return all(statically_known_true(a == b) for a, b in zip(padded, second, strict=True))


def _to_terms(coefficient: Coefficient[Variable], gradient: Tensor) -> None:
    if coefficient.tanh:
        gradient = gradient * (1 - reference.evaluate(_with_tensors(coefficient)).square())
    for term in coefficient.terms:
        if isinstance(term, Choice):
            mask: Any = term.mask.tensor
            term.chosen.add(torch.where(mask, gradient, 0))
            term.otherwise.add(torch.where(mask, 0, gradient))
        else:
            term.add(gradient)


def _with_tensors(form: Any) -> Any:
    return map_tensors(form, lambda x, _: x.tensor if isinstance(x, Variable) else x)


class Formula(abc.ABC, Generic[F]):
    """The gradient of one forward op, whose form `F` holds `Variable`s."""

    name: ClassVar[str]  # of the forward op

    @abc.abstractmethod
    def inputs_of_results(self, form: F) -> list[Any]:
        """For each result, the parts of the form that it depends on."""

    @abc.abstractmethod
    def beyond_the_kernel(self, form: F) -> Iterable[Variable]:
        """Those whose gradients come from the reference, in plain PyTorch."""

    @abc.abstractmethod
    def large_reads(self, form: F) -> Iterable[Variable]:
        """The activations that the backward op reads. The others are not saved."""

    def saved_results(self, form: F, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return ()

    @abc.abstractmethod
    def pieces(
        self, form: F, saved: Sequence[Tensor], incoming: Sequence[Tensor | None], ask: Requests
    ) -> Iterable[Any]:
        """Those of the backward op's form."""

    def register(self) -> None:
        forward = getattr(torch.ops.fx_fusion, self.name).default

        def dispatch(keys: Any, inputs: list[Tensor], operands: list[Tensor], form: str) -> Any:
            if torch.is_grad_enabled() and any(x.requires_grad for x in inputs + operands):
                return list(_Fused.apply(self, form, len(inputs), *inputs, *operands))
            return below_autograd(forward, keys, inputs, operands, form)

        LIBRARY.impl(self.name, dispatch, "Autograd", with_keyset=True)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula[Any], text: str, inputs: int, *tensors: Tensor) -> Any:
        results = getattr(torch.ops.fx_fusion, formula.name)(
            tensors[:inputs], tensors[inputs:], text
        )
        ctx.formula, ctx.text = formula, text
        ctx.kinds = [(each.shape, each.dtype) for each in tensors]
        variables = _variables(ctx, tensors)
        form = codec.bind(text, variables)
        saved = set(variables)
        if not any(each.is_wanted for each in formula.beyond_the_kernel(form)):
            saved = {
                *formula.large_reads(form),
                *tensors_of(form, Role.TERM, Role.TABLE, Role.OTHER),
            }
        kept = [each.tensor if each in saved else None for each in variables]
        ctx.save_for_backward(*kept, *formula.saved_results(form, results))
        ctx.set_materialize_grads(False)
        parts = zip(results, formula.inputs_of_results(form), strict=True)
        ctx.mark_non_differentiable(
            *(result for result, part in parts if not any(x.is_wanted for x in tensors_of(part)))
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Any:
        formula, count, saved = ctx.formula, len(ctx.kinds), ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"fx_fusion::{formula.name} has no second derivative: expected create_graph=False, "
                "got True"
            )
        variables = _variables(ctx, saved[:count])
        form = codec.bind(ctx.text, variables)
        others = [x for x in dict.fromkeys(formula.beyond_the_kernel(form)) if x.is_wanted]
        if others:
            _by_reference(formula, form, others, incoming)
        _by_kernel(formula, form, saved[count:], incoming)
        gradients = (None if x.gradient is None else x.gradient.to(x.dtype) for x in variables)
        return None, None, None, *gradients


def _variables(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Variable]:
    wanted = ctx.needs_input_grad[-len(tensors) :]
    return [Variable(*kind, *rest) for kind, *rest in zip(ctx.kinds, wanted, tensors, strict=True)]


def _by_kernel(
    formula: Formula[Any], form: Any, saved: Sequence[Tensor], incoming: Sequence[Tensor | None]
) -> None:
    family = OPS[f"{formula.name}_backward"].family
    ask = Requests(family.join_dim)
    pieces = tuple(
        each for each in formula.pieces(form, saved, incoming, ask) if [*gradients_of(each)]
    )
    if not pieces:
        return
    sums = [each.sums for each in gradients_of(pieces) if each.sums is not None]
    run = _run_for(pieces, family.join_dim) if sums else 1
    arguments = codec.arguments(_with_tensors(family.form_type(pieces, run)))
    results = getattr(torch.ops.fx_fusion, family.name)(*arguments)
    totals = dict(zip(sums, _totals([results[at] for at in sums], family.join_dim), strict=True))
    for at, (receiver, result) in enumerate(zip(ask.receivers, results, strict=True)):
        _to_terms(receiver, totals.get(at, result))


def _totals(sums: Sequence[Tensor], dim: int) -> list[Tensor]:
    """`x.sum(dim, keepdim=True)` for each."""
    if not sums or any(statically_known_true(x.numel() == 0) for x in sums):
        return [x.sum(dim, keepdim=True) for x in sums]
    pieces = tuple(Runs(x[None].flatten(dim + 1).flatten(0, -3)) for x in sums)
    totals = sum_runs.functional(*codec.arguments(SumRuns(pieces)))
    pairs = zip(sums, totals, strict=True)
    return [total.view(*x.shape[:dim], 1, *x.shape[dim + 1 :]) for x, total in pairs]


def _run_for(pieces: Sequence[Any], token_dim: int) -> int:
    """The longest that leaves enough runs. A symbolic size gets no guard."""
    shapes = [next(tensors_of(piece, Role.INPUT)).shape for piece in pieces]
    counts = [math.prod(shape[: token_dim + 1]) for shape in shapes]
    if not all(isinstance(count, int) for count in counts):
        return _SYMBOLIC_RUN
    return max((run for run in _RUNS if run * _FEWEST_RUNS <= max(counts)), default=_RUNS[0])


def _by_reference(
    formula: Formula[Any], form: Any, wanted: Sequence[Variable], incoming: Sequence[Tensor | None]
) -> None:
    """Gives `wanted` their whole gradients, so that the kernel need not."""
    family = OPS[formula.name].family
    leaves = {x: x.tensor.detach().requires_grad_(x in wanted) for x in tensors_of(form)}
    with torch.enable_grad():
        pieces = family.reference(map_tensors(form, lambda x, _: leaves[x]))
        results = [torch.cat(each, family.join_dim) for each in pieces]
    reached = [
        (x, g) for x, g in zip(results, incoming, strict=True) if g is not None and x.requires_grad
    ]
    outputs, seeds = [x for x, _ in reached], [g.to(x.dtype) for x, g in reached]
    found = (
        torch.autograd.grad(outputs, [leaves[x] for x in wanted], seeds, allow_unused=True)
        if reached
        else ()
    )
    for variable, gradient in zip(wanted, found, strict=False):
        variable.gradient = gradient
    for variable in wanted:
        variable.is_wanted = False
