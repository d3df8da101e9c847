"""Input checks that the ops share. An error names the argument, what was expected and what came."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from fx_fusion._forms.common import Blend, Choice, Coefficient, Norm, Source
from fx_fusion._forms.form import ACTIVATION_DTYPES, OPERAND_DTYPES
from fx_fusion._runtime.strided import Strided
from fx_fusion._torch.tensors import any_has_a_tangent

MOST_CHANNELS = 32768  # a norm's values stay in the registers of one block


def require(holds: Any, name: str, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{name}: expected {expected}, got {got}")


def check_dtype(name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, allowed))}, got {dtype}")


def check_devices(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> None:
    device = tensors[0].device
    for name, tensor in zip(names, tensors, strict=True):
        require(tensor.device == device, name, f"device {device}, as {names[0]}", tensor.device)


def refuse_tangents(name: str, tensors: Sequence[torch.Tensor]) -> None:
    if any_has_a_tangent(tensors):
        raise NotImplementedError(
            f"{name}: expected no tangent, as the ops have no forward-mode derivative, got one"
        )


def check_width(name: str, channels: int) -> None:
    require(0 < channels <= MOST_CHANNELS, name, f"1 to {MOST_CHANNELS} channels a row", channels)


def check_operand(
    tensor: Strided, shape: Sequence[int], dtypes: Sequence[torch.dtype] = OPERAND_DTYPES
) -> None:
    check_dtype(tensor.name, tensor.dtype, dtypes)
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if len(tensor.shape) > len(shape) or not all(_broadcasts(own, full) for own, full in sizes):
        expected = f"a shape that broadcasts to {list(shape)}"
        require(False, tensor.name, expected, list(tensor.shape))


def _broadcasts(own: int, full: int) -> bool:
    """In this order, no size that depends on data is asked for its value."""
    return statically_known_true(own == 1) or guard_or_false(own == full) or bool(own == 1)


def check_coefficient(coefficient: Coefficient[Strided] | None, shape: Sequence[int]) -> None:
    if coefficient is None:
        return
    require(coefficient.terms, "terms", "at least one tensor", "none")
    for term in coefficient.terms:
        if isinstance(term, Choice):
            check_operand(term.mask, (*shape[:-1], 1), [torch.bool])
            check_operand(term.chosen, shape)
            check_operand(term.otherwise, shape)
        else:
            check_operand(term, shape)


def check_input(tensor: Strided, source: Source[Strided] | None, shape: Sequence[int]) -> None:
    """A large input, which may be int32 if it has a source."""
    check_operand(tensor, shape, (*ACTIVATION_DTYPES, torch.int32) if source else ACTIVATION_DTYPES)
    for coefficient in (*source.scales, source.bias) if source else ():
        check_coefficient(coefficient, shape)
    if source and source.blend:
        require(tensor.shape[-1:] == (shape[-1],), tensor.name, "all channels", list(tensor.shape))
        _check_blend(source.blend, shape)


def _check_blend(blend: Blend[Strided], shape: Sequence[int]) -> None:
    check_operand(blend.other, shape, ACTIVATION_DTYPES)
    for log in (blend.own_log, blend.other_log):
        runs = log.shape[-1] if log.shape else 1
        expected = f"a last size that divides {shape[-1]}"
        require(runs > 0 and shape[-1] % runs == 0, log.name, expected, runs)
        check_operand(log, (*shape[:-1], runs), [torch.float32])


def check_norm(norm: Norm[Strided] | None, shape: Sequence[int]) -> None:
    if norm is None:
        return
    if isinstance(norm.eps, Strided):
        check_operand(norm.eps, ())
    check_coefficient(norm.weight, shape)
    check_coefficient(norm.bias, shape)
