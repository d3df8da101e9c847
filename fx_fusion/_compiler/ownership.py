"""The rule for writing over a tensor.

Its storage must be made in this graph, and every other reader, earlier or later, must provably see
a disjoint part of it. Earlier readers count because Inductor may compute one lazily, after the
write, and because it may build a tensor inside the buffer of a `cat` that reads it.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion import _library
from fx_fusion._compiler import inductor
from fx_fusion._compiler.gathered import is_collective
from fx_fusion._compiler.policy import reads_strides, stride_sensitive
from fx_fusion.patterns import nodes
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Index, Unproved, frame
from fx_fusion.patterns.nodes import aten, op, prims
from fx_fusion.patterns.sizes import as_size, at_most, product

# Ops that Inductor gives a buffer of their own. Others, such as index_put or a collective's wait,
# can end up as their input.
_ALLOCATES = {
    aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten.convolution,
    aten.add, aten.sub, aten.mul, aten.div, aten.clone, prims.convert_element_type,
    _library.linear.linear_cat.overloadpacket, _library.linear.linear_gelu.overloadpacket,
}  # fmt: skip
_PARTITIONS = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, operator.getitem}


class Ownership:
    """The rule for one graph. The ops in `functional` return new tensors."""

    def __init__(self, graph: Graph, functional: Container[Any]) -> None:
        self._functional = functional
        self._fixed = stride_sensitive(graph)
        # AOTInductor may compute any other node just once, and keep it as a constant.
        inputs = graph.find_nodes(op="placeholder")
        self._varying = set(nodes.ancestors(inputs, nodes.readers))
        self._needed = _needed(graph)

    def may_overwrite(self, call: Node, written: Sequence[Node]) -> bool:
        """Whether `written` may hold the first results of `call`."""
        results = inductor.tree_leaves(nodes.value(call))
        return all(
            self._may_hold(x, results[number], _holders(call, number)) and self._owns(call, x)
            for number, x in enumerate(written)
        )

    def _owns(self, call: Node, x: Node) -> bool:
        base = _base(x)
        is_ours = base in self._varying and self._is_made_here(base)
        return is_ours and _is_alone(call, x, base, self._needed)

    def _is_made_here(self, base: Node) -> bool:
        if op(base) is aten.cat:
            # A part may be computed straight into its buffer, and so share its readers with it.
            return all(_is_only_read_by(base, part) for part in base.all_input_nodes)
        if op(base) is operator.getitem:
            call: Any = base.args[0]
            if len(_holders(call, base.args[1])) > 1:
                return False
            base = call
        is_new = base.target in self._functional or hasattr(base.target, "twin")
        return is_new or op(base) in _ALLOCATES

    def _may_hold(self, x: Node, result: Any, holders: Sequence[Node]) -> bool:
        tensor = nodes.value(x)
        if not isinstance(result, torch.Tensor) or _kind(tensor) != _kind(result):
            return False
        if _placement(tensor) == _placement(result):
            return True
        return all(self._takes_layout(node, tensor) for node in holders)

    def _takes_layout(self, node: Node, tensor: Any) -> bool:
        """Whether `node` could be `tensor` with no change in values, and with no new copy."""
        if node in self._fixed:
            return False
        for user in nodes.readers(node):
            if op(user) is aten.view_as_complex or user.target is aten.view.dtype:
                return False  # these need certain strides
            if _is_view_of(user, node):
                is_reshape = op(user) in (aten.reshape, aten.view, aten._unsafe_view)
                target = aten.reshape.default if is_reshape else user.target  # which cannot fail
                view = inductor.run_fake(target, tensor, *user.args[1:], **user.kwargs)
                is_copy = is_reshape and not inductor.shares_storage(view, tensor)
                if is_copy or not self._takes_layout(user, view):
                    return False
                continue
            if not _takes_any_strides(user):
                return False
            if _may_become(user, node) and not self._takes_layout(user, tensor):
                return False
        return True


def _needed(graph: Graph) -> set[Node]:
    """The nodes whose values matter. A site's old nodes may stay behind for their shapes alone."""
    roots = [node for node in graph.nodes if node.is_impure() or node.meta.get("unbacked_bindings")]
    return set(nodes.ancestors(roots, lambda n: n.all_input_nodes if nodes.reads_values(n) else ()))


def _holders(call: Node, number: Any) -> list[Node]:
    """The nodes that stand for one result of `call`."""
    if nodes.is_tensor(call):
        return [call]
    return [user for user in call.users if user.args[1:] == (number,)]


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, [as_size(size) for size in tensor.shape]


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    memory = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return *_strides(tensor), *map(as_size, memory)


def _strides(tensor: torch.Tensor) -> list[Any]:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return [as_size(stride) for size, stride in dims if as_size(size) != 1]


def _base(x: Node) -> Any:
    """The node that `x` is a view of, or None if two elements of `x` could be the same one."""
    if 0 in _strides(nodes.value(x)):
        return None
    while nodes.is_view(x):
        if op(x) not in _PARTITIONS or x.target is aten.view.dtype:
            return None
        source = x.all_input_nodes[0]
        if op(x) is aten.reshape:
            reshaped = inductor.run_fake(aten.reshape.default, *x.args)
            if not inductor.shares_storage(reshaped, nodes.value(source)):
                return None
        x = source
    return x


def _is_only_read_by(cat: Node, part: Node) -> bool:
    while nodes.is_view(part):
        part = part.all_input_nodes[0]
    if part.op == "placeholder":
        return True  # always copied
    return op(part) in _ALLOCATES and nodes.consumers(part, nodes.is_view) == [cat]


def _is_alone(call: Node, x: Node, base: Node, needed: Container[Node]) -> bool:
    """Whether `x`, as one argument of `call`, is the only reader of its part of `base`."""
    reads, region = list(_reads(base)), _region(x, base)
    reads.remove((call, x))
    return not any(
        _sees_storage(reader) or not _disjoint(region, _region(seen, base), base)
        for reader, seen in reads
        if reader in needed
    )


def _sees_storage(reader: Node) -> bool:
    """Whether the reader may reach beyond the view that it is given, or use it at any time."""
    return reader.op == "output" or reads_strides(reader) or is_collective(reader)


def _is_view_of(user: Node, node: Node) -> bool:
    is_plain = not reads_strides(user) and op(user) is not aten.copy_
    return nodes.is_view(user) and is_plain and user.args[0] is node


def _reads(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each use of `node` or of a view of it: the reader, and the node that it reads."""
    for user in nodes.readers(node):
        if _is_view_of(user, node):
            yield from _reads(user)
        else:
            uses = sum(each is node for each in inductor.tree_leaves((user.args, user.kwargs)))
            yield from [(user, node)] * uses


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


def _disjoint(first: Index, second: Index, base: Node) -> bool:
    """Tries to part the two by range, or by their range within some period."""
    if _apart(first, second):
        return True
    shape = nodes.shape(base)
    periods = [step for _, step in (*first.terms, *second.terms)]
    for period in dict.fromkeys([*periods, *(product(shape[dim:]) for dim in range(len(shape)))]):
        try:
            parts = zip(first.divide(period), second.divide(period), strict=True)
        except Unproved:
            continue
        if any(_apart(*pair) for pair in parts):
            return True
    return False


def _apart(first: Index, second: Index) -> bool:
    return at_most(first.last + 1, second.offset) or at_most(second.last + 1, first.offset)


def _may_become(user: Node, node: Node) -> bool:
    """Whether Inductor could compute `user` over `node`, as it does an index_put or a scatter."""
    is_new = torch.Tag.pointwise in getattr(user.target, "tags", ()) or op(user) in _ALLOCATES
    if is_new or not nodes.is_tensor(user) or user.args[:1] != (node,):
        return False
    return _kind(nodes.value(user)) == _kind(nodes.value(node))


def _takes_any_strides(node: Node) -> bool:
    target = getattr(node.target, "twin", node.target)
    is_known = getattr(target, "namespace", "") in ("aten", "prims", "fx_fusion")
    return is_known or torch.Tag.flexible_layout in getattr(target, "tags", ())
