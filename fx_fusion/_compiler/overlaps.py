"""Whether two views of one tensor can see the same element."""

import operator

from torch.fx import Node

from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index, frame
from fx_fusion.patterns.algebra.trails import follow
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import at_most, product

PARTITIONS = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, operator.getitem}
_VIEWS = {*PARTITIONS, *nodes.COMPLEX_VIEWS, aten.view.dtype, aten.expand}


def is_narrowing_view(node: Node) -> bool:
    """Whether it is a view that shows no more than its input does."""
    return op(node) in _VIEWS and nodes.is_view(node)


def base_of(node: Node) -> Node:
    while is_narrowing_view(node):
        node = node.all_input_nodes[0]
    return node


def are_disjoint(first: Node, second: Node, base: Node) -> bool:
    """Tries to part the two by range, or by their range within some period."""
    one, other = _region(first, base), _region(second, base)
    if _apart(one, other):
        return True
    shape = nodes.shape(base)
    periods = [step for _, step in (*one.terms, *other.terms)]
    for period in dict.fromkeys([*periods, *(product(shape[dim:]) for dim in range(len(shape)))]):
        try:
            parts = zip(one.divide(period), other.divide(period), strict=True)
        except Unproved:
            continue
        if any(_apart(*pair) for pair in parts):
            return True
    return False


def _region(node: Node, base: Node) -> Index:
    """The positions in `base` that `node` can see, or more."""
    while True:
        if nodes.is_tensor(node):
            trail = follow(Element(node, Index.over(frame(nodes.shape(node)))), {base})
            if (end := trail.end.element).node is base:
                return end.index
            if end.node is not node:
                node = end.node
                continue
        node = node.all_input_nodes[0]


def _apart(first: Index, second: Index) -> bool:
    return at_most(first.last + 1, second.offset) or at_most(second.last + 1, first.offset)
