"""Small rewrites that run first, so that the recogniser meets fewer spellings."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Index, flatten, frame
from fx_fusion.patterns.nodes import aten, op, prims
from fx_fusion.patterns.sizes import as_size


def simplify(graph: Graph) -> None:
    for node in list(graph.nodes):
        if op(node) is aten.cat and nodes.is_float(node) and nodes.numel(node) != 0:
            _rejoin(node)
        if op(node) is aten.select and nodes.is_float(node):
            _squeeze(node)
        if nodes.is_float(node):
            _share_casts(node)


def _squeeze(select: Node) -> None:
    """Selecting the only entry of a dimension drops no value."""
    source, dim = argument(select, "self"), argument(select, "dim")
    if as_size(nodes.value(source).shape[dim]) == 1 and argument(select, "index") in (0, -1):
        select.target, select.args, select.kwargs = aten.squeeze.dim, (source, dim), {}


def _rejoin(cat: Node) -> None:
    """`cat(split(x))` is a copy of `x`. Inductor drops the copy where that is safe."""
    shape, parts = nodes.shape(cat), argument(cat, "tensors")
    if not all(nodes.is_view(part) and nodes.numel(part) != 0 for part in parts):
        return
    if any(nodes.value(part).dtype != nodes.value(cat).dtype for part in parts):
        return
    dim, start, sources = argument(cat, "dim") % nodes.value(cat).dim(), 0, None
    for part in parts:
        axes = frame(nodes.shape(part))
        placed = [Index.of(axis) + (start if at == dim else 0) for at, axis in enumerate(axes)]
        exact = follow(Element(part, Index.over(axes))).exact
        here = [each.node for each in exact if each.index == flatten(placed, shape)]
        sources = [node for node in here if sources is None or node in sources]
        start = as_size(start + axes[dim].size)
    for source in sources or ():
        same = nodes.shape(source) == shape and nodes.value(source).dtype == nodes.value(cat).dtype
        if same and _is_row_major(cat):
            cat.target, cat.args = aten.clone.default, (source,)
            cat.kwargs = {"memory_format": torch.contiguous_format}
            for part in dict.fromkeys(parts):
                _erase_if_unused(part)
            return


def _is_row_major(node: Node) -> bool:
    """`cat` gives channels-last or contiguous strides, and the former have an outer stride of 1."""
    strides = nodes.value(node).stride()
    return len(strides) < 4 or (as_size(strides[-1]) == 1 and as_size(strides[1]) != 1)


def _erase_if_unused(node: Node) -> None:
    if not node.users and nodes.is_view(node):
        source = node.all_input_nodes[0]
        node.graph.erase_node(node)
        _erase_if_unused(source)


def _share_casts(node: Node) -> None:
    """Autocast casts a tensor again for each linear layer that reads it."""
    first: dict[torch.dtype, Node] = {}
    for cast in sorted(user for user in node.users if op(user) is prims.convert_element_type):
        if nodes.value(cast).dtype.itemsize < nodes.value(node).dtype.itemsize:
            kept = first.setdefault(nodes.value(cast).dtype, cast)
            if kept is not cast and not (nodes.escapes(cast) or nodes.escapes(kept)):
                cast.replace_all_uses_with(kept)
                node.graph.erase_node(cast)
