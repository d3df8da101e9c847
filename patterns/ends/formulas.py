"""A scale that is no chain of arithmetic: one with choices, bits, logarithms or a second scale.

    exponent = where(isnan(peak), 255, (peak.view(int32) >> 23) - 8)

Each node becomes the operations that eager mode runs for it, with its rounding or wrapping.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES, OPERAND_DTYPES
from fx_fusion._forms.sink import SATURATING_DTYPES, SCALE_DTYPES, Earlier, Operation, range_of
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.moves import RULES, only_moves
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.literals import literal, rounded
from fx_fusion.patterns.ends.scales import KINDS, Operations, Peak, operation_at, peak_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import REDUCTIONS

_Value = Any  # a number, a `View` of one, or an `Earlier`
_MOST_OPERATIONS = 96
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32
_SIZE, _SIGN, _INFINITY = 0x7FFFFFFF, -0x80000000, 0x7F800000  # in a float's bits
_UP_TO_E8M0 = "cvt.rp.satfinite.ue8m0x2.f32 $0, 0.0, $1;"
_UNARY = {
    aten.log2: "log2", aten.exp2: "exp2", aten.ceil: "ceil", aten.floor: "floor",
    aten.round: "nearest", aten.reciprocal: "reciprocal",
}  # fmt: skip
_BINARY = {
    **KINDS, aten.sub: "plus",
    aten.bitwise_and: "bit_and", aten.bitwise_or: "bit_or", aten.bitwise_xor: "bit_xor",
    aten.bitwise_left_shift: "shift_left", aten.__lshift__: "shift_left",
    aten.bitwise_right_shift: "shift_right", aten.__rshift__: "shift_right",
}  # fmt: skip
_CASTS = prims.convert_element_type, aten.view.dtype
_COMPARISONS = aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge


def formula(element: Element) -> tuple[Operations, Peak]:
    """`element` as operations on one peak. They may also read tensors that have one number."""
    found = _Formula(reads_numbers=nodes.numel(element.node) != 1)
    found.hold(found.value(element))
    if found.peak is None:
        raise Unproved("it is computed from no peak")
    return tuple(found.operations), found.peak


def whole_peaks(node: Node) -> list[Peak]:
    """If `node` is the largest magnitude of a whole tensor, all that are, in the graph's order."""

    def onward(each: Node) -> list[Node]:
        ways = *nodes.SAME_VALUES, aten.abs, *REDUCTIONS
        return [] if op(each) in REDUCTIONS else [x for x in each.users if op(x) in ways]

    if not (nodes.is_real(node) and (own := peak_at(Element.whole(node)))):
        return []
    near = (x for x in nodes.nearby(own.source, onward, steps=8) if op(x) in REDUCTIONS)
    singles = (x for x in sorted({node, *near}) if nodes.is_real(x) and nodes.numel(x) == 1)
    peaks = (peak_at(Element.whole(each)) for each in singles)
    return [each for each in peaks if each and each.source is own.source]


class _Formula:
    def __init__(self, *, reads_numbers: bool) -> None:
        self.operations: list[Operation[View]] = []
        self.peak: Peak | None = None
        self._reads_numbers, self._values, self._depth = reads_numbers, dict[Element, _Value](), 0

    def value(self, element: Element) -> _Value:
        if element not in self._values:
            self._depth += 1
            if max(self._depth, len(self.operations)) > _MOST_OPERATIONS:
                raise Unproved("it has too many operations")
            self._values[element] = self._found(element)
            self._depth -= 1
        return self._values[element]

    def hold(self, value: _Value) -> Earlier:
        """Makes it the number that the next operation works on."""
        if value != Earlier(len(self.operations)):
            self.operations.append(_operation("take", value, type(value) is int))
        return Earlier(len(self.operations))

    def _then(self, start: _Value, *operations: Operation[View]) -> _Value:
        if not operations:
            return start
        self.hold(start)
        self.operations += operations
        return Earlier(len(self.operations))

    def _on_integers(self, start: _Value, **steps: _Value) -> _Value:
        return self._then(start, *(_operation(kind, x, True) for kind, x in steps.items()))

    def _found(self, element: Element) -> _Value:
        node = element.node
        if not nodes.is_tensor(node) or nodes.value(node).is_complex():
            raise Unproved("it reads what is no real tensor")
        if (number := literal(node)) is not None:
            return float(number) if nodes.is_float(node) else int(number)
        if self._reads_numbers and nodes.numel(node) == 1:
            return self._one_number(element)
        if peak := _peak_held_by(element):
            if self.peak not in (None, peak):
                raise Unproved("it has several peaks")
            self.peak = peak
            return Earlier(0)
        return self._computed(element)

    def _one_number(self, element: Element) -> _Value:
        """The kernel computes what it can, which saves a launch and rounds as eager mode does."""
        if _peak_held_by(element):  # layers that each take it then read the same one
            return _as_number(whole_peaks(element.node)[0].element.node)
        before = list(self.operations), dict(self._values), self._depth, self.peak
        with trying("operation on one number", element.node):
            return self._computed(element)
        self.operations, self._values, self._depth, self.peak = before
        return _as_number(element.node)

    def _computed(self, element: Element) -> _Value:
        node, dtype = element.node, nodes.dtype(element.node)
        if only_moves(node):
            return self.value(RULES[op(node)](element))
        if dtype in ACTIVATION_DTYPES and (found := operation_at(node)):
            return self._then(self.value(element.operand(found[0])), *found[1])
        if (getattr(node.target, "__name__", "") == "inline_asm_elementwise") and (
            node.kwargs.get("asm_str") == _UP_TO_E8M0 and node.kwargs.get("pack") == 1
        ):
            return self._up_to_e8m0(self._operand(element, node.args[0], torch.float32))
        if node.op != "call_function" or node.kwargs or dtype not in (*SCALE_DTYPES, *_INTEGERS):
            raise Unproved("an operation has options, or a dtype that the kernels lack")
        if op(node) in _CASTS:
            (source,) = node.all_input_nodes
            convert = self._cast if op(node) is prims.convert_element_type else self._reinterpreted
            return convert(self.value(element.operand(source)), nodes.dtype(source), dtype)

        def given(at: int, dtype: torch.dtype = dtype) -> _Value:
            return self._operand(element, node.args[at], dtype)

        if op(node) in (*_COMPARISONS, aten.isnan, aten.isinf):
            return self._comparison(node, given)
        if op(node) is aten.where:
            return self._choice(given(0, torch.bool), given(1), given(2))
        if op(node) is aten.index_put and (mask := _mask_of(node)):
            number = self.value(Element.whole(argument(node, "values")))
            return self._choice(self._operand(element, mask, torch.bool), number, given(0))
        if dtype in _INTEGERS:
            return self._wrapped(self._integer_arithmetic(node, given), dtype)
        return self._cast(self._arithmetic(node, given), torch.float32, dtype)

    def _operand(self, element: Element, given: Any, dtype: torch.dtype) -> _Value:
        """In the dtype that the operation computes in. Devices differ if that loses digits."""
        if isinstance(given, Node):
            if (
                not nodes.is_tensor(given)
                or nodes.value(given).device != nodes.value(element.node).device
            ):
                raise Unproved("an operand is a size, or on another device")
            own = nodes.dtype(given)
            if own.is_floating_point and not nodes.covers(dtype, own):
                raise Unproved("an operand is narrowed")
            return self._cast(self.value(element.operand(given)), own, dtype)
        if dtype in _INTEGERS:
            least, most = (0, 1) if dtype == torch.bool else range_of(dtype)
            if isinstance(given, int) and least <= given <= (
                2**32 - 1 if dtype == torch.int32 else most
            ):
                return (int(given) - _SIGN) % 2**32 + _SIGN
        elif isinstance(given, int | float) and (
            dtype == torch.float32 or rounded(given, dtype) == given
        ):
            return float(given)
        raise Unproved("a number does not fit the dtype of its operation")

    def _arithmetic(self, node: Node, given: Callable[[int], _Value]) -> _Value:
        if op(node) in _UNARY and len(node.args) == 1:
            return self._then(given(0), _operation(_UNARY[op(node)]))
        if op(node) is aten.abs:
            return self._on_integers(given(0), bit_and=_SIZE)
        if op(node) is aten.neg:
            return self._on_integers(given(0), bit_xor=_SIGN)
        if node.target is aten.pow.Scalar:
            return self._then(given(1), _operation("power_of", given(0)))
        is_by_number = op(node) is aten.div and not isinstance(node.args[1], Node)
        if op(node) not in _BINARY or len(node.args) != 2 or is_by_number:
            raise Unproved("the kernels lack one of its operations")
        first, second = given(0), given(1)
        if op(node) is aten.sub:
            is_number = isinstance(second, float)
            second = -second if is_number else self._on_integers(second, bit_xor=_SIGN)
        return self._then(first, _operation(_BINARY[op(node)], second))

    def _integer_arithmetic(self, node: Node, given: Callable[[int], _Value]) -> _Value:
        if op(node) is aten.neg:
            return self._on_integers(given(0), times=-1)
        if op(node) is aten.bitwise_not and nodes.dtype(node) == torch.bool:
            return self._on_integers(given(0), bit_xor=1)
        if (kind := _BINARY.get(op(node))) in (None, "over") or len(node.args) != 2:
            raise Unproved("the kernels lack one of its operations")
        first, second = given(0), given(1)
        if op(node) is aten.sub:
            is_number = isinstance(second, int) and second != _SIGN
            second = -second if is_number else self._on_integers(second, times=-1)
        if "shift" in str(kind) and second not in range(8 * nodes.dtype(node).itemsize):
            raise Unproved("it shifts by a tensor, or too far")
        return self._then(first, _operation(kind, second, True))

    def _comparison(self, node: Node, given: Callable[[int, torch.dtype], _Value]) -> _Value:
        dtype = nodes.dtype(node.all_input_nodes[0])
        if dtype not in (*ACTIVATION_DTYPES, *_INTEGERS):
            raise Unproved("it compares in a dtype that the kernels lack")
        first, on_integers = given(0, dtype), dtype in _INTEGERS
        if op(node) in (aten.isnan, aten.isinf) and not on_integers:
            size = self._on_integers(first, bit_and=_SIZE)
            if op(node) is aten.isinf:
                return self._on_integers(size, equals=_INFINITY)
            return self._on_integers(_INFINITY, below=size)
        if any(isinstance(x, int) and x >= 2**31 for x in node.args):
            raise Unproved("it compares with a number beyond its dtype")
        if len(node.args) != 2 or {nodes.dtype(each) for each in node.all_input_nodes} != {dtype}:
            raise Unproved("it compares two dtypes")
        pair = first, given(1, dtype)
        low, high = pair[::-1] if op(node) in (aten.gt, aten.ge) else pair
        kind = "equals" if op(node) in (aten.eq, aten.ne) else "below"
        result = self._then(low, _operation(kind, high, on_integers))
        if op(node) in (aten.le, aten.ge):
            same = self._then(low, _operation("equals", high, on_integers))
            return self._on_integers(same, bit_or=result)
        return self._on_integers(result, bit_xor=1) if op(node) is aten.ne else result

    def _choice(self, condition: _Value, chosen: _Value, otherwise: _Value) -> _Value:
        when = condition if isinstance(condition, Earlier) else self.hold(condition)
        return self._then(otherwise, _operation("take", chosen, type(chosen) is int, when))

    def _cast(self, value: _Value, own: torch.dtype, dtype: torch.dtype) -> _Value:
        if own == dtype or (own == torch.bool and dtype in _INTEGERS):
            return value
        if dtype in _INTEGERS and own.is_floating_point:
            if dtype == torch.bool:
                return self._wrapped(self._on_integers(value, bit_and=_SIZE), dtype)
            return self._wrapped(self._then(value, _operation("convert")), dtype)
        if dtype in _INTEGERS:
            return self._wrapped(value, dtype)
        if not own.is_floating_point:
            value, own = self._then(value, _operation("convert", None, True)), torch.float32
        if dtype in SATURATING_DTYPES:
            least, most = range_of(dtype)
            value = self._then(value, _operation("at_least", least), _operation("at_most", most))
        is_exact = dtype == torch.float32 or (dtype.itemsize > 1 and nodes.covers(dtype, own))
        return value if is_exact else self._then(value, _operation("round", dtype))

    def _wrapped(self, value: _Value, dtype: torch.dtype) -> _Value:
        if dtype == torch.bool:
            return self._on_integers(value, equals=0, bit_xor=1)
        if dtype == torch.uint8:
            return self._on_integers(value, bit_and=0xFF)
        spare = 32 - 8 * dtype.itemsize
        return self._on_integers(value, shift_left=spare, shift_right=spare) if spare else value

    def _reinterpreted(self, value: _Value, own: torch.dtype, dtype: torch.dtype) -> _Value:
        if {own, dtype} <= {torch.float32, torch.int32}:
            return value if isinstance(value, Earlier) else self.hold(value)
        if {own, dtype} != {torch.bfloat16, torch.int16}:
            raise Unproved("it reads bits that the kernels do not hold")
        return self._on_integers(
            value, **{"shift_left" if own == torch.int16 else "shift_right": 16}
        )

    def _up_to_e8m0(self, value: _Value) -> _Value:
        """Blackwell's instruction, in those that every card has. Its least result is 2⁻¹²⁷."""
        size = self._on_integers(value, bit_and=_SIZE)
        is_least = self._on_integers(size, below=0x400001)
        is_nan = self._on_integers(_INFINITY, below=size)
        finite = self._on_integers(
            size, at_most=_INFINITY - 0x800000, plus=0x7FFFFF, shift_right=23
        )
        return self._choice(is_nan, 0xFF, self._choice(is_least, 0, finite))


def _operation(kind: Any, value: Any = None, on_integers: bool = False, when: Any = None) -> Any:
    """A NaN goes by its bits, as it would make two equal forms differ."""
    if isinstance(value, float) and math.isnan(value):
        if kind != "take":
            raise Unproved("it computes with a NaN")
        (value,), on_integers = struct.unpack("i", struct.pack("f", value)), True
    return Operation(kind, value, on_integers, when)


def _peak_held_by(element: Element) -> Peak | None:
    """By the node itself, and not by one that it is a view or a cast of."""
    is_own = op(element.node) not in _CASTS and not only_moves(element.node)
    return peak_at(element) if is_own and nodes.dtype(element.node) in ACTIVATION_DTYPES else None


def _as_number(node: Node) -> View:
    if nodes.dtype(node) not in OPERAND_DTYPES:
        raise Unproved("it reads a tensor of a dtype that the kernels lack")
    return View(node, ((aten.reshape.default, ((),)),) * bool(nodes.shape(node)), ())


def _mask_of(put: Node) -> Node | None:
    """That of `x[mask] = number`."""
    (mask, *others), x = argument(put, "indices"), argument(put, "self")
    is_mask = nodes.is_tensor(mask) and nodes.dtype(mask) == torch.bool and not others
    is_plain = literal(argument(put, "values")) is not None and not argument(put, "accumulate")
    return mask if is_mask and is_plain and nodes.shape(mask) == nodes.shape(x) else None
