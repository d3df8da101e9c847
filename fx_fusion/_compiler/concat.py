"""Removes the concatenations beside attention that only move data.

Before                                          After
    v = cat([view(text_v), view(image_v)], 1)       v = view(cat([text_v, image_v]))
    out = cat([attention, mlp], -1) @ weight        out = linear_cat([attention, mlp], weight)

In the first, Inductor then has each matmul write straight into its part of the result.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion import _library
from fx_fusion._compiler.builder import Builder, refresh_views
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument
from fx_fusion.patterns.attention import is_attention
from fx_fusion.patterns.nodes import aten, op
from fx_fusion.patterns.sizes import product
from fx_fusion.patterns.views import is_row_major

_MATMULS = (aten.mm.default, aten.addmm.default)
_KEEPS_VALUES = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, aten.clone, operator.getitem}
_ALIGNED_BYTES = 16  # cuBLAS is slow on a slice of the weight that starts anywhere else


def remove_concatenations(graph: Graph, cats: list[Node]) -> None:
    build = Builder(graph)
    first_write = next(filter(nodes.writes, graph.nodes), graph.output_node())
    for cat in cats:
        if (linear := linear_after(cat)) and linear < first_write:
            build.anchor = build.origin = linear
            _replace(linear, _linear_of_parts(build, cat, linear))
        elif matmuls := _matmuls_before(cat):
            build.anchor = build.origin = cat
            joined = build.call(aten.cat.default, matmuls)
            _replace(cat, build.call(aten.reshape.default, joined, nodes.shape(cat)))


def linear_after(cat: Node) -> Node | None:
    """The linear layer that alone reads `cat`, if that joins attention with something else."""
    if op(cat) is not aten.cat or not _is_uniform(cat) or not _joins_dim(cat, -1):
        return None
    if nodes.dtype(cat) == torch.float16:
        return None  # a partial sum could overflow where the whole does not
    flat, parts = cat, argument(cat, "tensors")
    while (linear := nodes.sole_reader(flat)) and op(linear) is aten.reshape:
        flat = linear
    if linear is None or linear.target not in _MATMULS or linear.kwargs or len(parts) != 2:
        return None
    *bias, x, weight = linear.args
    if x is not flat or flat in (*bias, weight) or nodes.shape(flat)[1] != nodes.shape(cat)[-1]:
        return None
    row_bytes = [nodes.shape(part)[-1] * nodes.dtype(cat).itemsize for part in parts]
    aligned = all(isinstance(count, int) and count % _ALIGNED_BYTES == 0 for count in row_bytes)
    return linear if aligned and any(map(_comes_from_attention, parts)) else None


def _linear_of_parts(build: Builder, cat: Node, linear: Node) -> Node:
    rows, parts = nodes.shape(linear)[0], argument(cat, "tensors")
    flat = [build.call(aten.reshape.default, each, (rows, nodes.shape(each)[-1])) for each in parts]
    bias = linear.args[0] if linear.target is aten.addmm.default else None
    return build.call(_library.linear.linear_cat, bias, flat, linear.args[-1])


def _matmuls_before(cat: Node) -> list[Node] | None:
    """The matmuls whose outputs, one after the other, are `cat`, if it goes into attention."""
    if not _is_uniform(cat) or not any(map(is_attention, nodes.consumers(cat, nodes.is_view))):
        return None
    dim = argument(cat, "dim") % nodes.value(cat).dim()
    if product(nodes.shape(cat)[:dim]) != 1 or not is_row_major(cat):
        return None  # in a batch, the rows of one matmul lie apart
    matmuls: list[Any] = []
    for part in argument(cat, "tensors"):
        while op(part) in (aten.reshape, aten.alias) and nodes.sole_reader(part):
            part = part.args[0]
        if part.target not in _MATMULS or not nodes.sole_reader(part) or part in matmuls:
            return None
        matmuls.append(part)
    return matmuls if len({nodes.shape(each)[1] for each in matmuls}) == 1 else None


def _is_uniform(cat: Node) -> bool:
    whole, parts = nodes.value(cat), [nodes.value(each) for each in argument(cat, "tensors")]
    alike = all((part.dtype, part.dim()) == (whole.dtype, whole.dim()) for part in parts)
    return alike and whole.dtype.is_floating_point and 0 not in nodes.shape(cat)


def _joins_dim(cat: Node, dim: int) -> bool:
    return (argument(cat, "dim") - dim) % nodes.value(cat).dim() == 0


def _comes_from_attention(node: Node) -> bool:
    return any(map(is_attention, nodes.origins(node, _KEEPS_VALUES)))


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    refresh_views(new)
    nodes.erase_unused([old])
