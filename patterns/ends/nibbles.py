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
from fx_fusion.patterns.ends.scales import float_input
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
    if not nodes.is_tensor(node) or nodes.dtype(node) != torch.uint8:
        return False
    joined: Any = node.args[0] if op(node) is prims.convert_element_type else node
    return op(joined) in _JOINS and not nodes.is_float(joined)


def nibbles_at(node: Node) -> tuple[Node, Nibbles]:
    """The scaled values whose codes `node` holds."""
    whole, calls = Element.whole(node), list[_Call]()
    results: dict[Element, _Result] = {}
    sources, floats = set[Node](), set[Node]()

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
        if float_input(own):
            floats.add(own)
            return called(None, (), {})
        if only_moves(own):
            return result_of(RULES[op(own)](element), depth)
        if _is_scaled(own) or not _is_plain(own):
            pair = whole.index * 2, whole.index * 2 + 1
            if element.index not in pair:
                raise Unproved("it does not pack neighbours")
            sources.add(own)
            return _Result(pair.index(element.index))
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
    if not _is_scaled(scaled):
        error = Limit if scaled.op == "call_function" else Unproved
        raise error(f"its 4-bit codes come from {scaled.target}, and not from scaled values")
    if nodes.numel(scaled) != times(nodes.numel(node), 2):
        raise Limit("it packs only some of the values, or a symbolic number that may be odd")
    if floats:
        raise Limit("dynamic=True hides its floats; set torch._dynamo.config.specialize_float")
    if not (nibbles := _recognised(tuple(calls), nodes.dtype(scaled))):
        raise Limit("its 4-bit codes differ from e2m1 with ties to even, and each sign kept")
    return scaled, nibbles


def _is_scaled(node: Node) -> bool:
    """By a tensor. From torch 2.16, so may be the bounds of a clamp behind that."""
    if op(node) in (aten.clamp_min, aten.clamp_max):
        return float_input(node.args[1]) is not None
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
        # Many times over, as a short loop casts a NaN of float16 otherwise than a long one.
        specials = torch.stack([beside_zero, torch.zeros_like(beside_zero)], 1).repeat(64, 1)
        six, minus_zero, *of_nans = run(specials)[: len(beside_zero)].tolist()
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
    if dtype == torch.float16:
        bits = torch.arange(2**16).to(torch.int16).view(dtype).float().view(torch.int32).long()
    values = _floats(bits | (bits & 0x7FFFFFFF > 0x7F800000) * 0x400000, dtype)
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
    return torch.stack([values, values[order]], 1)


def _floats(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """From those of a float32. A cast would make all NaNs one."""
    if dtype == torch.bfloat16:
        return (bits >> 16).to(torch.int16).view(dtype)
    values = bits.to(torch.int32).view(torch.float32)
    if dtype == torch.float32:
        return values
    nans = (bits >> 16 & 0x8000 | bits >> 13 & 0x7FFF).to(torch.int16)
    return nans.where(values.isnan(), values.to(dtype).view(torch.int16)).view(dtype)
