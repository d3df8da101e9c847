"""Makes a forward op differentiable, by a call of its backward op and some small sums."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from fx_fusion._autograd.requests import Requests, Variable, with_tensors
from fx_fusion._ends import runs
from fx_fusion._forms import codec
from fx_fusion._forms.form import Role, map_tensors, tensors_of
from fx_fusion._forms.gradient import gradients_of
from fx_fusion._library.checks import refuse_tangents
from fx_fusion._library.family import LIBRARY, OPS, F
from fx_fusion._torch.tensors import below_autograd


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
    def reads(self, form: F) -> Iterable[Variable]:
        """Those that the backward reads. The others are not saved."""

    def saved_results(self, form: F, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return ()

    @abc.abstractmethod
    def pieces(
        self, form: F, saved: Sequence[Tensor], incoming: Sequence[Tensor | None], ask: Requests
    ) -> Iterable[Any]:
        """The backward form's. `ask` gives a `Gradient` for each tensor that needs one, or None."""

    def register(self) -> None:
        forward = getattr(torch.ops.fx_fusion, self.name).default

        def dispatch(keys: Any, inputs: list[Tensor], operands: list[Tensor], form: str) -> Any:
            refuse_tangents(f"fx_fusion::{self.name}", inputs + operands)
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
            saved = set(formula.reads(form))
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
    family: Any = OPS[f"{formula.name}_backward"].family
    ask = Requests(family.join_dim)
    pieces = tuple(
        each for each in formula.pieces(form, saved, incoming, ask) if [*gradients_of(each)]
    )
    if not pieces:
        return
    sums = [each.sums for each in gradients_of(pieces) if each.sums is not None]
    run = (
        runs.length_for([next(tensors_of(x, Role.INPUT)) for x in pieces], family.join_dim)
        if sums
        else 1
    )
    arguments = codec.arguments(with_tensors(family.form_type(pieces, run)))
    results = getattr(torch.ops.fx_fusion, family.name)(*arguments)
    rows = [results[at] for at in sums]
    totals = dict(zip(sums, runs.totals(rows, family.join_dim), strict=True))
    ask.hand_out([totals.get(at, result) for at, result in enumerate(results)])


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
        variable.is_done = True
