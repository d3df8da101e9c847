"""Pairs of e2m1 codes. torch has no cast to them, so each library spells its own, bit by bit.

Whatever the spelling, it is run: on every bfloat16, the float32s on either side of each, and those
around each number that it holds.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.nibbles import NANS, Nibbles, packed
from fx_fusion._torch.graphs import on_real_tensors
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.moves import RULES, only_moves
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.ends.literals import literal
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import times

_JOINS = aten.bitwise_or, aten.bitwise_xor, aten.add
_UNTAGGED = prims.convert_element_type, aten.view.dtype, aten.__lshift__, aten.__rshift__
_MOST_CALLS = 256


@dataclass(frozen=True)
class _Result:
    """That of an earlier call. The first two are the even and the odd values."""

    at: int


_Call = tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...], str]


def may_pack(node: Node) -> bool:
    return op(node) in _JOINS and nodes.is_tensor(node) and nodes.dtype(node) == torch.uint8


def nibbles_at(node: Node) -> tuple[Node, Nibbles]:
    """The scaled values whose codes `node` holds."""
    whole, calls = Element.whole(node), list[_Call]()
    results: dict[Element, _Result] = {}
    sources = set[Node]()

    def result_of(element: Element, depth: int = 0) -> _Result:
        if max(depth, len(calls)) > _MOST_CALLS:
            raise Unproved("it has too many operations")
        if element not in results:
            results[element] = found(element, depth + 1)
        return results[element]

    def found(element: Element, depth: int) -> _Result:
        own = element.node
        if not nodes.is_tensor(own):
            raise Unproved("it reads a size")
        if (number := literal(own)) is not None:
            shape = (1,) * bool(nodes.shape(own))  # which counts for the promotion of dtypes
            return called(torch.full, (shape, number), {"dtype": nodes.dtype(own), "device": "cpu"})
        if only_moves(own):
            return result_of(RULES[op(own)](element), depth)
        if _is_scaled(own):
            pair = whole.index * 2, whole.index * 2 + 1
            if element.index not in pair or nodes.numel(own) != times(nodes.numel(node), 2):
                raise Unproved("it does not pack neighbours")
            sources.add(own)
            return _Result(pair.index(element.index))
        if not _is_plain(own):
            raise Unproved("it is no function of two scaled values")
        args = (
            result_of(element.operand(x), depth) if isinstance(x, Node) else x for x in own.args
        )
        return called(own.target, tuple(args), own.kwargs)

    def called(target: Any, args: tuple[Any, ...], kwargs: Any) -> _Result:
        calls.append((target, args, tuple(kwargs.items()), repr(args)))  # as 1 == 1.0
        return _Result(len(calls) + 1)

    result_of(whole)
    if len(sources) != 1 or not {_Result(0), _Result(1)} <= {*results.values()}:
        raise Unproved("it does not pack neighbours")
    (scaled,) = sources
    if not (nibbles := _recognised(tuple(calls), nodes.dtype(scaled))):
        raise Limit("its 4-bit codes are not e2m1's, rounded to the nearest even one")
    return scaled, nibbles


def _is_scaled(node: Node) -> bool:
    if op(node) not in (aten.mul, aten.div) or nodes.dtype(node) not in ACTIVATION_DTYPES:
        return False
    return all(isinstance(each, Node) and literal(each) is None for each in node.args)


def _is_plain(node: Node) -> bool:
    """Whether it is elementwise, and can be run on the CPU."""
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    has_numbers = all(isinstance(x, int | float | str) for x in node.kwargs.values())
    keeps_shape = op(node) is not aten.view.dtype or nodes.shape(node) == nodes.shape(
        node.all_input_nodes[0]
    )
    is_torchs = nodes.namespace(node) == "aten" and is_pointwise and not nodes.writes(node)
    return (is_torchs or op(node) in _UNTAGGED) and has_numbers and keeps_shape


@functools.lru_cache(maxsize=16)
def _recognised(calls: tuple[_Call, ...], dtype: torch.dtype) -> Nibbles | None:
    def run(pairs: Tensor) -> Tensor:
        results = [each.contiguous() for each in pairs.unbind(1)]
        for target, args, kwargs, _ in calls:
            given = (results[x.at] if isinstance(x, _Result) else x for x in args)
            results.append(target(*given, **dict(kwargs)))
        return results[-1]

    with on_real_tensors(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        nans = _floats(torch.tensor(NANS) << 20, dtype)
        beside_zero = torch.cat([torch.tensor([6.0, -0.0], dtype=dtype), nans])
        six, minus_zero, *of_nans = run(
            torch.stack([beside_zero, torch.zeros_like(beside_zero)], 1)
        ).tolist()
        is_high = six > 0xF
        nibbles = Nibbles(tuple(x >> 4 * is_high & 0xF for x in of_nans), is_high, minus_zero > 0)
        pairs = _probes([x for call in calls for x in call[1] if isinstance(x, int | float)], dtype)
        return nibbles if run(pairs).equal(packed(pairs.float(), nibbles).flatten()) else None


def _probes(numbers: list[float], dtype: torch.dtype) -> Tensor:
    """Pairs in which each probe comes first once, and second once. A product's NaN is quiet."""
    held = torch.tensor(numbers, dtype=torch.float64)
    as_bits = held.float().view(torch.int32).long(), held.nan_to_num(0).long()
    middles = torch.cat([torch.arange(2**16) << 16, *as_bits, as_bits[0] ^ 1 << 31])
    bits = (middles[:, None] + torch.arange(-1, 2)).flatten()
    is_nan = bits & 0x7FFFFFFF > 0x7F800000
    values = _floats(bits | is_nan * 0x400000, dtype)
    if dtype == torch.float16:
        values = torch.arange(2**16).to(torch.int16).view(dtype) * 1
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
    return torch.stack([values, values[order]], 1)


def _floats(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Those of a float32. A cast to bfloat16 would make all NaNs one."""
    if dtype == torch.bfloat16:
        return (bits >> 16).to(torch.int16).view(dtype)
    return bits.to(torch.int32).view(torch.float32).to(dtype)
