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
from torch.fx import Node

from fx_fusion._compiler import inductor
from fx_fusion._compiler.policy import READS_STRIDES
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
}  # fmt: skip
_PARTITIONS = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, operator.getitem}


def may_overwrite(
    call: Node, written: Sequence[Node], fixed: Container[Node], functional: Container[Any]
) -> bool:
    """Whether `written` may hold the first results of `call`. `fixed` nodes keep their strides."""
    results = inductor.tree_leaves(nodes.value(call))
    for number, (x, result) in enumerate(zip(written, results, strict=False)):
        tensor, base = nodes.value(x), _base(x)
        if not isinstance(result, torch.Tensor) or _layout(tensor)[:3] != _layout(result)[:3]:
            return False
        if base is None or not _is_made_here(base, functional) or not _is_alone(call, x, base):
            return False
        holders = (
            [call] if nodes.is_tensor(call) else [u for u in call.users if u.args[1:] == (number,)]
        )
        fills_its_storage = nodes.numel(x) == nodes.numel(base) and _layout(tensor) == _layout(
            result
        )
        if not fills_its_storage and not all(
            _takes_layout(node, tensor, fixed) for node in holders
        ):
            return False
    return True


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    shape = [as_size(size) for size in tensor.shape]
    strides = [
        as_size(stride) for stride, size in zip(tensor.stride(), shape, strict=True) if size != 1
    ]
    return tensor.dtype, tensor.device, shape, strides


def _base(x: Node) -> Node | None:
    """The node that `x` is a view of, if no two elements of `x` are the same one."""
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


def _is_made_here(base: Node, functional: Container[Any]) -> bool:
    if op(base) is aten.cat:
        # Its parts may be computed straight into its buffer, and then their readers are its readers.
        return all(_is_only_read_by(base, part) for part in base.all_input_nodes)
    call: Any = base.args[0] if op(base) is operator.getitem else base
    is_ours = call.op == "call_function" and (
        call.target in functional or hasattr(call.target, "twin")
    )
    return op(base) in _ALLOCATES or is_ours


def _is_only_read_by(cat: Node, part: Node) -> bool:
    while nodes.is_view(part):
        part = part.all_input_nodes[0]
    if part.op == "placeholder":
        return True  # always copied
    return op(part) in _ALLOCATES and nodes.consumers(part, nodes.is_view) == [cat]


def _is_alone(call: Node, x: Node, base: Node) -> bool:
    """Whether `x`, as one argument of `call`, is the only reader of its part of `base`."""
    region, skipped = _region(x, base), False
    for reader, seen in _reads(base):
        if reader is call and seen is x and not skipped:
            skipped = True
        elif op(reader) in READS_STRIDES or getattr(reader.target, "namespace", "").startswith(
            "_c10d"
        ):
            return False
        elif not _disjoint(region, _region(seen, base), base):
            return False
    return True


def _reads(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each use of `node` or of a view of it: the reader, and the node that it reads."""
    for user in nodes.readers(node):
        if nodes.is_view(user) and op(user) not in READS_STRIDES and user.args[0] is node:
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
            (first_outer, first_inner), (second_outer, second_inner) = (
                first.divide(period),
                second.divide(period),
            )
        except Unproved:
            continue
        if _apart(first_inner, second_inner) or _apart(first_outer, second_outer):
            return True
    return False


def _apart(first: Index, second: Index) -> bool:
    return at_most(first.last + 1, second.offset) or at_most(second.last + 1, first.offset)


def _takes_layout(node: Node, tensor: torch.Tensor, fixed: Container[Node]) -> bool:
    """Whether `node` could be `tensor` with no change in values, and with no new copy."""
    if node in fixed:
        return False
    for user in nodes.readers(node):
        if (
            user.op == "output"
            or op(user) is aten.view_as_complex
            or user.target is aten.view.dtype
        ):
            return False
        if nodes.is_view(user):
            args = (tensor, *user.args[1:])
            view = inductor.run_fake(user.target, *args, **user.kwargs)  # type: ignore[arg-type]
            is_copy = op(user) is aten.reshape and not inductor.shares_storage(view, tensor)
            if is_copy or not _takes_layout(user, view, fixed):
                return False
        elif not _takes_any_strides(user):
            return False
    return True


def _takes_any_strides(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return (
        getattr(node.target, "namespace", "") in ("aten", "prims")
        or torch.Tag.flexible_layout in tags
    )
