"""The rule for writing over a tensor.

Its storage must be made in this graph, and every other reader, earlier or later, must provably see
a disjoint part of it. Earlier readers count because Inductor may compute one lazily, after the
write, and because it may build a tensor inside the buffer of a `cat` that reads it.
"""

import operator
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fx_fusion._compiler.overlaps import PARTITIONS, are_disjoint, is_narrowing_view
from fx_fusion._torch import inductor
from fx_fusion._torch.graphs import schema, storage_id
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import (
    MATMULS,
    exact_nodes,
    has_its_own_layout,
    rigid_nodes,
    takes_any_strides,
)
from fx_fusion.patterns.graph.sizes import all_strides, as_size, strides_that_matter

# Ops that Inductor gives a buffer of their own. Others, such as index_put or a collective's wait,
# can end up as their input.
_ALLOCATES = {
    *MATMULS, aten.convolution,
    aten.add, aten.sub, aten.mul, aten.div, aten.clone, prims.convert_element_type,
}  # fmt: skip
_CUSTOM_KERNELS = ("triton_kernel_wrapper_mutation", "flex_attention")
_MOST_READS = 16  # each is compared with each other one


class Ownership:
    """The rule for one final graph, which may have writes. The ops in `functional` return new
    tensors."""

    def __init__(self, graph: Graph, functional: Container[Any]) -> None:
        self._functional = functional
        self._rigid, self._exact = rigid_nodes(graph), exact_nodes(graph)
        # AOTInductor may compute any other node just once, and keep it as a constant.
        inputs = graph.find_nodes(op="placeholder")
        self._varying = set(nodes.ancestors(inputs, nodes.readers))
        self._bases: dict[Node, Node] = {}  # what each node is a view of, or the node itself
        self._reads: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)  # of each base
        unread = _for_their_shapes(graph)
        for node in graph.nodes:
            is_view = is_narrowing_view(node)
            self._bases[node] = self._bases[node.all_input_nodes[0]] if is_view else node
            if node not in unread and not is_view:
                for x in _arguments(node):
                    self._reads[self._bases[x]].append((node, x))

    def may_overwrite(self, call: Node, written: Sequence[Node]) -> bool:
        """Whether `written` may hold the first results of `call`."""
        results = inductor.tree_leaves(nodes.value(call))
        return all(
            self._owns(call, x) and self._may_hold(x, results[number], _holders(call, number))
            for number, x in enumerate(written)
        )

    def _owns(self, call: Node, x: Node) -> bool:
        base = self._bases[x]
        reads = self._reads[base]
        if len(reads) > _MOST_READS or (call, x) not in reads or not _is_part_of(x, base):
            return False
        is_ours = base in self._varying and self._is_made_here(base)
        return is_ours and _is_alone(call, x, base, reads)

    def _is_made_here(self, base: Node) -> bool:
        if op(base) is aten.cat:
            # A part may be computed straight into its buffer, and so share its readers with it.
            return all(self._is_only_read_by(base, part) for part in base.all_input_nodes)
        if op(base) is operator.getitem:
            call: Any = base.args[0]
            if len(_holders(call, base.args[1])) > 1:
                return False
            base = call
        return base.target in self._functional or _allocates(base)

    def _is_only_read_by(self, cat: Node, part: Node) -> bool:
        base = self._bases[part]
        if base.op == "placeholder":
            return True  # always copied
        return _allocates(base) and all(reader is cat for reader, _ in self._reads[base])

    def _may_hold(self, x: Node, result: Any, holders: Sequence[Node]) -> bool:
        tensor = nodes.value(x)
        if not isinstance(result, torch.Tensor) or _kind(tensor) != _kind(result):
            return False
        if self._exact.intersection(holders) and all_strides(tensor) != all_strides(result):
            return False
        if _placement(tensor) != _placement(result):
            return self._rigid.isdisjoint(holders) and _need_no_copy(holders, tensor)
        # An earlier rewrite may yet change the strides of what follows its inputs' layout.
        base = self._bases[x]
        maker = base.all_input_nodes[0] if op(base) is operator.getitem else base
        is_settled = has_its_own_layout(maker) or maker.target in self._functional
        return is_settled or self._rigid.isdisjoint(holders)


def _for_their_shapes(graph: Graph) -> set[Node]:
    """The nodes whose values nothing needs. A site's old ones may stay for their shapes alone."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        is_known = schema(node) is not None or op(node) is operator.getitem
        is_unread = is_known and found.issuperset(node.users) and not nodes.stays(node)
        if is_unread or not nodes.reads_values(node):
            found.add(node)
    return found


def _need_no_copy(holders: Sequence[Node], tensor: torch.Tensor) -> bool:
    """Whether the nodes could be `tensor` without a new copy."""
    pending = [(node, tensor) for node in holders]
    while pending:
        node, tensor = pending.pop()
        for user in nodes.readers(node):
            if user.op == "output" or user.meta.get("unbacked_bindings"):
                return False
            if is_narrowing_view(user):
                view = inductor.run_fake(user.target, tensor, *user.args[1:], **user.kwargs)
                if op(user) is aten.reshape and storage_id(view) != storage_id(tensor):
                    return False
                pending.append((user, view))
            elif _may_become(user, node):
                pending.append((user, tensor))
    return True


def _arguments(node: Node) -> list[Node]:
    """Each as often as it is given."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _allocates(node: Node) -> bool:
    return op(node) in _ALLOCATES or nodes.namespace(node) == "fx_fusion"


def _holders(call: Node, number: Any) -> list[Node]:
    """The nodes that stand for one result of `call`."""
    if nodes.is_tensor(call):
        return [call]
    return [user for user in call.users if user.args[1:] == (number,)]


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, [as_size(size) for size in tensor.shape]


def _placement(tensor: torch.Tensor) -> tuple[Any, ...]:
    memory = tensor.storage_offset(), tensor.untyped_storage().nbytes()
    return *strides_that_matter(tensor), *map(as_size, memory)


def _is_part_of(x: Node, base: Node) -> bool:
    """Whether `x` is a true view of `base`, in which no two elements are the same one."""
    if 0 in nodes.strides(x):
        return False
    while x is not base:
        if op(x) not in PARTITIONS:
            return False
        source = x.all_input_nodes[0]
        if op(x) is aten.reshape:
            reshaped = inductor.run_fake(aten.reshape.default, *x.args)
            if storage_id(reshaped) != storage_id(nodes.value(source)):
                return False
        x = source
    return True


def _is_alone(call: Node, x: Node, base: Node, reads: Sequence[tuple[Node, Node]]) -> bool:
    """Whether `x`, as one argument of `call`, is the only reader of its part of `base`."""
    others = list(reads)
    others.remove((call, x))
    return all(_stays_within(reader) and are_disjoint(x, seen, base) for reader, seen in others)


def _stays_within(reader: Node) -> bool:
    """Whether the reader sees only the view that it is given, and only while it runs."""
    namespace = getattr(reader.target, "namespace", "aten")
    is_custom = namespace not in ("aten", "prims", "higher_order") and not nodes.is_collective(
        reader
    )
    is_trusted = is_custom or getattr(reader.target, "__name__", "") in _CUSTOM_KERNELS
    return is_trusted or takes_any_strides(reader)


def _may_become(user: Node, node: Node) -> bool:
    """Whether Inductor could compute `user` over `node`, as it does an index_put or a scatter."""
    is_new = torch.Tag.pointwise in getattr(user.target, "tags", ()) or _allocates(user)
    if is_new or not nodes.is_tensor(user) or user.args[:1] != (node,):
        return False
    return _kind(nodes.value(user)) == _kind(nodes.value(node))
