"""Scales that are filled up with zeros and laid out in tiles, as `Scale` describes."""

from typing import Any

from torch.fx import Node

from fx_fusion._forms.sink import TILE_ROWS, TILE_SCALES
from fx_fusion._torch.graphs import argument
from fx_fusion._torch.sizes import floor_quotient
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index, frame
from fx_fusion.patterns.algebra.moves import RULES
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.graph.sizes import Size, as_size, at_most, quotient

_RUN = 32  # of rows
_ON_THE_WAY = {*nodes.SAME_VALUES, aten.view.dtype, aten.slice_scatter, aten.constant_pad_nd}
_ALIKE = {*nodes.RESHAPES, aten.clone, aten.view.dtype}


def swizzles_of(scales: Node, columns: int) -> tuple[list[Node], set[Node]]:
    """The nodes that hold `scales` swizzled, and all on the way to them."""

    def onward(node: Node) -> list[Node]:
        return [x for x in node.users if op(x) in _ON_THE_WAY and _has_bytes(x)]

    reached = nodes.nearby(scales, onward, nodes.HORIZON) if _has_bytes(scales) else set()
    found = {each for each in reached if _is_swizzled(each, scales, columns)}
    way = reached.intersection(
        nodes.ancestors(found, lambda node: reached.intersection(node.all_input_nodes))
    )
    ends = {_base(each, found) for each in found if not found.issuperset(nodes.readers(each))}
    # One that is still a view shares its storage with what is not swizzled.
    return sorted(each for each in ends if not nodes.is_view(each) or is_only_read(each)), way


def _base(node: Node, among: set[Node]) -> Node:
    while nodes.is_view(node) and node.args[0] in among:
        node = node.all_input_nodes[0]
    return node


def _has_bytes(node: Node) -> bool:
    return nodes.is_tensor(node) and nodes.dtype(node).itemsize == 1


def _is_swizzled(end: Node, scales: Node, columns: int) -> bool:
    across = -(-columns // TILE_SCALES)
    rows = quotient(nodes.numel(scales), columns)
    down = quotient(nodes.numel(end), across * TILE_ROWS * TILE_SCALES)
    if rows is None or down is None or down != _tiles_for(rows):
        return False
    axes = frame([down, across, _RUN, TILE_ROWS // _RUN, TILE_SCALES])
    element, wanted = Element(end, Index.over(axes)), Index.over([axes[x] for x in (0, 3, 2, 1, 4)])
    with trying("swizzled scales", end):
        while element.index != wanted:
            element = _before(element)
        return _is_filled_up(element.node, scales, columns, across * TILE_SCALES)
    return False


def _tiles_for(rows: Size) -> Size:
    return as_size(floor_quotient(rows + TILE_ROWS - 1, TILE_ROWS))


def _before(element: Element) -> Element:
    node = element.node
    if op(node) is aten.permute:
        return RULES[aten.permute](element)
    if op(node) not in _ALIKE or not _has_bytes(source := node.all_input_nodes[0]):
        raise Unproved("it is not laid out in tiles")
    return Element(source, element.index)


def _is_filled_up(node: Node, scales: Node, own: int, columns: int) -> bool:
    """Whether `node` is a matrix with so many `columns`: `scales` in rows of `own`, and zeros."""
    while node is not scales:
        source = _without_zeros(node)
        if source is None or not _has_bytes(source):
            return False
        if nodes.numel(source) != nodes.numel(node):
            if len(nodes.shape(node)) != 2 or nodes.shape(node)[1] != columns:
                return False
            columns = nodes.shape(source)[1]
        node = source
    return columns == own


def _without_zeros(node: Node) -> Any:
    """What `node` has the bytes of, in front of any zeros along each dimension."""
    if op(node) in _ALIKE:
        return node.args[0]
    if op(node) is aten.permute:  # of dimensions of size 1
        source = _before(whole := Element.whole(node))
        return source.node if source.index == whole.index else None
    if op(node) is aten.copy:
        source = argument(node, "src")
        is_same = nodes.is_tensor(source) and nodes.dtype(source) == nodes.dtype(node)
        return source if is_same and nodes.shape(source) == nodes.shape(node) else None
    if op(node) is aten.slice_scatter:
        is_leading = argument(node, "start") in (None, 0) and argument(node, "step") == 1
        *_, base = nodes.origins(argument(node, "self"), {aten.slice})
        is_zeros = op(base) is aten.full and repr(argument(base, "fill_value")) in ("0", "0.0")
        source = argument(node, "src")
        return (
            source if is_leading and is_zeros and nodes.dtype(source) == nodes.dtype(node) else None
        )
    if op(node) is aten.constant_pad_nd and repr(argument(node, "value")) in ("0", "0.0"):
        amounts = list(map(as_size, argument(node, "pad")))
        only_adds = all(x == 0 for x in amounts[::2]) and all(at_most(0, x) for x in amounts[1::2])
        return node.args[0] if only_adds else None
    return None
