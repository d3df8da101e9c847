"""An activation's backward: a gradient times the function's slope, however that is grouped."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from fx_fusion._ends.functions import FUNCTIONS, FunctionName
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims

_OPS: dict[Any, Callable[..., Any]] = {
    aten.add.Tensor: operator.add,
    aten.sub.Tensor: operator.sub,
    aten.mul.Tensor: operator.mul,
    aten.tanh.default: sympy.tanh,
    aten.erf.default: sympy.erf,
    aten.exp.default: sympy.exp,
}
_MOST_STEPS = 40  # a shared node counts each time, so that this bounds the expansion too
_SYMBOLS = sympy.symbols("first second")


@dataclass(frozen=True)
class SlopeMatch:
    """`gradient · function'(x)`. Both tensors have the result's shape and dtype."""

    function: FunctionName
    gradient: Node
    x: Node


def slope_at(result: Node) -> SlopeMatch:
    """`result` is computed in float32, and may then be rounded."""
    tensors: list[Node] = []
    found = _expanded(_formula(_before_cast(result), tensors, steps=[]))
    kinds = {(nodes.shape(x), nodes.dtype(x), nodes.value(x).device) for x in (result, *tensors)}
    if len(tensors) != 2 or len(kinds) != 1:
        raise Unproved("it does not read two tensors that are like its result")
    for function, at, wanted in _backwards():
        if found == wanted:
            return SlopeMatch(function, tensors[1 - at], tensors[at])
    raise Unproved("it is no product of a gradient and a slope")


def _before_cast(node: Node) -> Node:
    return node.all_input_nodes[0] if node.target is prims.convert_element_type.default else node


def _formula(value: Any, tensors: list[Node], steps: list[Node]) -> Any:
    """In the symbols of `tensors`, to which it adds those that it meets."""
    if type(value) in (int, float) and math.isfinite(value):
        return value
    if not nodes.is_real(value) or nodes.dtype(value) != torch.float32:
        raise Unproved("it is not computed in float32")
    if value.target in _OPS and not value.kwargs:
        steps.append(value)
        if len(steps) > _MOST_STEPS:
            raise Unproved("it has too many steps")
        return _OPS[value.target](*(_formula(each, tensors, steps) for each in value.args))
    if (tensor := _before_cast(value)) not in tensors:
        tensors.append(tensor)
    if len(tensors) > len(_SYMBOLS) or not nodes.is_real(tensor):
        raise Unproved("it reads more than two float tensors")
    return _SYMBOLS[tensors.index(tensor)]


@functools.cache
def _backwards() -> list[tuple[FunctionName, int, str]]:
    """Those that `_OPS` can spell, with either symbol as the argument."""
    return [
        (name, at, _expanded(_SYMBOLS[1 - at] * function.slope(x, sympy)))
        for at, x in enumerate(_SYMBOLS)
        for name, function in FUNCTIONS.items()
        if function.core in ("tanh", "erf")
    ]


def _expanded(formula: Any) -> str:
    """With each factor to seven digits."""
    whole = sympy.expand(formula)
    factors = whole.atoms(sympy.Number) - whole.atoms(sympy.Integer)
    return str(whole.xreplace({each: sympy.Float(f"{float(each):.7g}") for each in factors}))
