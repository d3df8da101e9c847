"""What a gather does along each dimension. Upsamples, reflections and replications all are one.

Their positions are computed from a range, and are read here as a function of the place `i`:

    5 - abs(5 - abs(arange(-1, 7)))     reflects 6 values, with one more on either side
    ((arange(12) + 0.5) * 0.5).long()   repeats each of them twice
"""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import sympy
import torch
from torch.fx import Node

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import Size, as_size, at_most, quotient

_PLACE = sympy.Symbol("place")
# sympy is only to compare these, and not to reason about them.
_ABS, _AT_LEAST, _AT_MOST, _WHOLE = map(sympy.Function, ("size", "at_least", "at_most", "whole"))
_BINARY = {
    aten.add: operator.add,
    aten.sub: operator.sub,
    aten.mul: operator.mul,
    aten.div: operator.truediv,
    aten.true_divide: operator.truediv,
    aten.clamp_min: _AT_LEAST,
    aten.clamp_max: _AT_MOST,
}
_EXACT_DTYPES = (torch.int64, torch.int32, torch.float64, torch.float32)
_EXACT_DENOMINATORS = (1, 2, 4, 8, 16)
_FACTORS = (1, 2, 4, 8)  # a float holds their reciprocals exactly


@dataclass(frozen=True)
class Spread:
    """Repeats each value `factor` times, or adds a border."""

    kind: Literal["repeat", "replicate", "reflect"]
    factor: int = 1
    before: int = 0
    after: int = 0


def spreads_of(gather: Node) -> dict[int, Spread]:
    """For each dimension that it changes."""
    source, indices = argument(gather, "self"), argument(gather, "indices")
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    shape, own = nodes.shape(source), nodes.shape(gather)
    if dims != list(range(dims[0], dims[-1] + 1)) or len(own) != len(shape):
        raise Unproved("it moves dimensions")
    found = {}
    for dim in dims:
        if nodes.shape(indices[dim]) != (own[dim], *(1,) * (dims[-1] - dim)):
            raise Unproved("its positions vary along another dimension")
        found[dim] = _spread(indices[dim], shape[dim], own[dim])
    return {dim: each for dim, each in found.items() if own[dim] != shape[dim]}


def _spread(positions: Node, size: Size, length: Size) -> Spread:
    starts: list[Size] = []
    found, last = _value(positions, length, starts), size - 1
    if (factor := quotient(length, size)) in _FACTORS:
        nearest = [_WHOLE(sympy.expand((_PLACE + sympy.S(half) / 2) / factor)) for half in (0, 1)]
        if found in (*nearest, *(_AT_MOST(each, last) for each in nearest)):
            return Spread("repeat", factor)
    before = -starts[0] if starts else None
    after = as_size(length - size - (before or 0))
    if not (isinstance(before, int) and isinstance(after, int)) or min(before, after) < 0:
        raise Unproved("its border is no fixed number of pixels")
    if found == _AT_MOST(_AT_LEAST(_PLACE - before, 0), last):
        return Spread("replicate", 1, before, after)
    is_mirrored = found == last - _ABS(last - _ABS(_PLACE - before))
    if is_mirrored and at_most(max(before, after), last):
        return Spread("reflect", 1, before, after)
    raise Unproved("its positions are no repetition, replication or reflection")


def _value(node: Any, length: Size, starts: list[Size], depth: int = 0) -> sympy.Expr:
    """Adds the start of each range to `starts`. No step may round."""
    if isinstance(node, int | float) and abs(node) < 2**24:
        return sympy.Rational(node)
    if isinstance(node, Node) and isinstance(nodes.value(node), torch.SymInt):
        return sympy.sympify(as_size(node))
    if not nodes.is_tensor(node) or nodes.dtype(node) not in _EXACT_DTYPES or depth > 16:
        raise Unproved("its positions are not computed exactly")
    if nodes.numel(node) not in (1, length):
        raise Unproved("its positions are spread over several dimensions")

    def part(given: Any) -> sympy.Expr:
        return _value(given, length, starts, depth + 1)

    target, plain = op(node), (argument(node, "alpha") in (None, 1), "rounding_mode" in node.kwargs)
    if target is prims.iota and argument(node, "step") == 1:
        starts.append(as_size(argument(node, "start")))
        return starts[-1] + (_PLACE if nodes.numel(node) == length else sympy.S.Zero)
    if target in (*nodes.RESHAPES, aten.scalar_tensor, aten.full, prims.convert_element_type):
        value = part(given := node.args[target is aten.full])
        is_fraction = nodes.is_float(given) or not (nodes.is_tensor(given) or value.is_integer)
        return _WHOLE(value) if is_fraction and not nodes.is_float(node) else value
    if target is aten.abs:
        return _ABS(part(node.args[0]))
    if target not in _BINARY or plain != (True, False) or len(node.args) != 2:
        raise Unproved("its positions are no arithmetic on a range")
    value = sympy.expand(_BINARY[target](*map(part, node.args)))
    if value.as_numer_denom()[1] not in _EXACT_DENOMINATORS:
        raise Unproved("its positions are rounded on the way")
    return value
