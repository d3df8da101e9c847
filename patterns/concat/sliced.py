"""The backward of a layer behind a concatenation, where attention's gradient would be copied.

Before                              After
    whole = g @ weight                  attention = g @ weight[:, :n]
    attention = whole[..., :n]          mlp = g @ weight[:, n:]
    mlp = whole[..., n:]
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fx_fusion._torch.attention import calls_that_need_one_layout
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import as_size
from fx_fusion.patterns.linear import Product
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject

_ALIGNED_COLUMNS = 8  # cuBLAS is slow on a slice of the weight that starts anywhere else


def find_sliced_matmuls(scan: Scan) -> Iterator[Site[Product[View]]]:
    for call in calls_that_need_one_layout(scan.graph):
        *_, part = nodes.origins(call.all_input_nodes[0], {*nodes.RESHAPES, aten.permute})
        if op(part) is not aten.slice:
            continue
        *_, matmul = nodes.origins(part.all_input_nodes[0], nodes.RESHAPES)
        parts = nodes.consumers(matmul, lambda node: op(node) in nodes.RESHAPES)
        is_free = matmul.target is aten.mm.default and matmul not in scan.claimed
        if is_free and _are_its_columns(parts, matmul):
            scan.claimed.add(matmul)
            yield from (_by_itself(each, matmul) for each in parts)


def _are_its_columns(parts: list[Node], matmul: Node) -> bool:
    """Whether the parts are slices of whole vectors, which are no more work than the matmul."""
    width = nodes.shape(matmul)[1]
    if not all(
        op(x) is aten.slice and nodes.shape(x.all_input_nodes[0])[-1] == width for x in parts
    ):
        return False
    widths = [nodes.shape(x)[-1] for x in parts]
    edges = [*widths, *map(_start, parts)]
    is_aligned = all(isinstance(x, int) and x >= 0 and x % _ALIGNED_COLUMNS == 0 for x in edges)
    is_dense = all(argument(x, "step") == 1 for x in parts)
    return is_aligned and is_dense and len(parts) > 1 and sum(widths) == width and all(widths)


def _start(part: Node) -> Any:
    return as_size(argument(part, "start") or 0)


def _by_itself(part: Node, matmul: Node) -> Site[Product[View]]:
    x, weight = argument(matmul, "self"), argument(matmul, "mat2")
    (rows, depth), width = nodes.shape(x), nodes.shape(part)[-1]
    ops = ((aten.slice.Tensor, (1, _start(part), _start(part) + width)),)
    form = Product(View.whole(x), View(weight, ops, (depth, width)))
    # Attention's backward is the reader that wants other strides, and is given them anyway.
    output = replace(Output.reshaped(part, 0, (rows, width)), keeps_strides=_is_for_attention(part))
    return Site(form, (output,), (Subject.of("concat", part),), frozenset({matmul}))


def _is_for_attention(part: Node) -> bool:
    readers = nodes.consumers(part, lambda node: op(node) in (aten.reshape, aten.permute))
    return set(readers) <= set(calls_that_need_one_layout(part.graph))
