"""AdaLN as plain functions."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fx_fusion._forms.codec import Name
from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._fusions.adaln import op as library
from fx_fusion._fusions.adaln.form import AdaLN, Modulation, Residual, Rows
from fx_fusion._library.checks import require
from fx_fusion._torch.tensors import in_graph
from fx_fusion.ops._call import Call, float_argument
from fx_fusion.ops._quantise import plain_sink

Sum = Tensor | Sequence[Tensor] | None


@in_graph
def adaln(
    x: Tensor,
    scale: Sum = None,
    shift: Sum = None,
    *,
    norm: Literal["layer", "rms"] = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    gate: Sum = None,
    sandwich: bool = False,
    sandwich_weight: Tensor | None = None,
    clamp: float | None = None,
    second: tuple[Sum, Sum] | None = None,
    dtype: torch.dtype | None = None,
    quantise: torch.dtype | None = None,
) -> Any:
    """`norm(r) * (1 + scale) + shift` in one launch, where `r` is `x` or `residual + gate * x`.

    Every other tensor broadcasts against `x` and has its own dtype and strides: `[B, 1, C]` is per
    batch and `[B, S, C]` per token. For per-frame values, view `x` as `[B, F, S / F, C]`. A
    sequence such as `(table, embedding)` stands for its sum, which is never stored.

    Args:
        x: `[..., C]` with 2 to 4 dimensions, in bf16, fp16 or fp32.
        scale: None leaves out `* (1 + scale)`.
        shift: None leaves out `+ shift`.
        norm: LayerNorm or RMSNorm over `C`, with its optional `weight` and `bias`, and `eps`.
        residual: added to `x` before the norm, which reads the sum as it is stored.
        gate: multiplies `x` before `residual` is added.
        sandwich: makes `r` into `residual + tanh(gate) * norm(x) * sandwich_weight`.
        clamp: limits `r` to `±clamp`, such as 65504 in fp16.
        second: the `(scale, shift)` of a second modulation of the same norm.
        dtype: of the modulated results. That of `x`, by default.
        quantise: an 8-bit dtype. Each modulated result is then not stored, and gives way to the
            codes and the scale for each row that `ops.quantise` would make of it.

    Returns:
        The modulated result. With `residual`, `second` or `quantise`, a tuple of `r` (in the dtype
        of `residual`), that result, and the second one, leaving out those that do not apply.
    """
    return _run(in_place=False, **locals())


@in_graph
def adaln_(
    x: Tensor,
    scale: Sum = None,
    shift: Sum = None,
    *,
    norm: Literal["layer", "rms"] = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    gate: Sum = None,
    sandwich: bool = False,
    sandwich_weight: Tensor | None = None,
    clamp: float | None = None,
    second: tuple[Sum, Sum] | None = None,
    dtype: torch.dtype | None = None,
    quantise: torch.dtype | None = None,
) -> Any:
    """`adaln` with its first result written over `x`, which may overlap no other argument.

    Codes cannot replace `x`, so `quantise` needs a `residual` here.
    """
    return _run(in_place=True, **locals())


def _run(
    *,
    in_place: bool,
    x: Tensor,
    scale: Sum,
    shift: Sum,
    norm: Literal["layer", "rms"],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    gate: Sum,
    sandwich: bool,
    sandwich_weight: Tensor | None,
    clamp: float | None,
    second: tuple[Sum, Sum] | None,
    dtype: torch.dtype | None,
    quantise: torch.dtype | None,
) -> Any:
    require(norm in ("layer", "rms"), "norm", "'layer' or 'rms'", repr(norm))
    require(sandwich or sandwich_weight is None, "sandwich_weight", "sandwich=True", "False")
    call, eps = Call(), float_argument("eps", eps)
    name = call.input("x", x)

    added = None
    if residual is None:
        alone = gate is None and not sandwich and clamp is None
        require(alone, "residual", "a tensor, for gate, sandwich or clamp", None)
    else:
        gated = _coefficient(call, "gate", gate, tanh=sandwich)
        inner = Norm(norm, eps, _coefficient(call, "sandwich_weight", sandwich_weight))
        limit = None if clamp is None else float_argument("clamp", clamp)
        base = call.operand("residual", residual)
        added = Residual(base, (gated,) if gated else (), inner if sandwich else None, limit)

    pairs = [("", (scale, shift))]
    if second is not None:
        is_pair = isinstance(second, list | tuple) and len(second) == 2
        require(is_pair, "second", "(scale, shift)", type(second).__name__)
        pairs.append(("second_", second))
    modulations = tuple(
        Modulation(
            _coefficient(call, f"{prefix}scale", each_scale, constant=1.0),
            _coefficient(call, f"{prefix}shift", each_shift),
        )
        for prefix, (each_scale, each_shift) in pairs
    )
    outer = Norm(norm, eps, _coefficient(call, "weight", weight), _coefficient(call, "bias", bias))
    dtypes = (dtype or x.dtype,) * len(modulations)
    stored = None if residual is None else residual.dtype
    sinks = () if quantise is None else (plain_sink("quantise", quantise),) * len(modulations)
    form = AdaLN((Rows(name, outer, modulations, added),), dtypes, stored, sinks)
    if in_place and len(form.outputs) == 1 and torch.compiler.is_exporting():
        # torch cannot load a program in which an op returns an empty list.
        return x.copy_(*call.run(library.functional, form, writes=False))
    op = library.in_place if in_place else library.functional
    results = call.run(op, form, writes=in_place, differentiable=quantise is None)
    results = [x, *results] if in_place else results
    return results[0] if len(results) == 1 else tuple(results)


def _coefficient(
    call: Call, name: str, given: Sum, *, constant: float = 0.0, tanh: bool = False
) -> Coefficient[Name] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple):
        return Coefficient((call.operand(name, given),), constant, tanh)
    require(given, name, "at least one tensor", "an empty sequence")
    terms = tuple(call.operand(f"{name}_{index}", term) for index, term in enumerate(given))
    return Coefficient(terms, constant, tanh)
