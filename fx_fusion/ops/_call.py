"""Gathers a plain function's tensors under the names that its errors will use."""

import functools
from typing import Any

import torch
from torch import Tensor

from fx_fusion._forms import codec
from fx_fusion._forms.codec import Name
from fx_fusion._forms.form import Form
from fx_fusion._library.checks import refuse_tangents, require

_encode = functools.lru_cache(maxsize=1024)(codec.encode)


def tensor_argument(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    return value


def float_argument(name: str, value: float) -> float:
    if not isinstance(value, int | float | torch.SymFloat):
        raise TypeError(f"{name}: expected a float, got {type(value).__name__}")
    require(float(value) >= 0, name, "a number that is not negative", value)
    return float(value)


class Call:
    def __init__(self) -> None:
        self._inputs: dict[Name, Tensor] = {}
        self._operands: dict[Name, Tensor] = {}

    def input(self, name: str, tensor: object) -> Name:
        self._inputs[key := Name(name)] = tensor_argument(name, tensor)
        return key

    def operand(self, name: str, tensor: object) -> Name:
        self._operands[key := Name(name)] = tensor_argument(name, tensor)
        return key

    def run(self, op: Any, form: Form, *, writes: bool, differentiable: bool = True) -> Any:
        if writes or not differentiable:
            self._refuse_gradients("a write in place" if writes else "a quantiser")
        inputs = list(self._inputs.values())
        text = _encode((*self._inputs, *self._operands), form)
        results = op(inputs, list(self._operands.values()), text)
        if writes:
            torch.autograd.graph.increment_version([x for x in inputs if not x.is_inference()])
        return results

    def _refuse_gradients(self, cause: str) -> None:
        for name, tensor in (self._inputs | self._operands).items():
            refuse_tangents(name.text, [tensor])
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"{name.text}: expected no gradient, as {cause} has no backward, got a tensor "
                    "that requires one; call under torch.no_grad()"
                )
