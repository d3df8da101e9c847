"""The concatenations beside attention that only move data.

Before                                          After
    v = cat([view(text_v), view(image_v)], 1)       v = view(cat([text_v, image_v]))
    out = cat([attention, mlp], -1) @ weight        out = linear_cat([attention, mlp], weight)

In the first, Inductor then has each matmul write straight into its part of the result.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic

from torch.fx import Node

from fx_fusion._forms import Form, T
from fx_fusion.patterns.algebra.views import View, is_row_major
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, is_attention, op
from fx_fusion.patterns.graph.sizes import as_size, product
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject

_MATMULS = (aten.mm.default, aten.addmm.default)
_WRITE_ANYWHERE = (*_MATMULS, aten._scaled_mm.default)
_KEEPS_VALUES = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, aten.clone, operator.getitem}
_ALIGNED_BYTES = 16  # cuBLAS is slow on a slice of the weight that starts anywhere else


@dataclass(frozen=True)
class JoinedRows(Form, Generic[T]):
    """`cat(matmuls)`."""

    matmuls: tuple[T, ...]


@dataclass(frozen=True)
class LinearOfParts(Form, Generic[T]):
    """`cat(parts, 1) @ weight + bias`."""

    bias: T | None
    parts: tuple[T, ...]
    weight: T


Concat = JoinedRows[View] | LinearOfParts[View]


def find_concat(scan: Scan) -> Iterator[Site[Concat]]:
    for cat in scan.graph.find_nodes(op="call_function", target=aten.cat.default):
        if _is_uniform(cat) and (site := _linear_after(cat) or _matmuls_before(cat)):
            yield site


def _linear_after(cat: Node) -> Site[Concat] | None:
    """The linear layer that alone reads `cat`, if that joins attention with something else."""
    flat, parts = cat, argument(cat, "tensors")
    if len(parts) != 2 or (argument(cat, "dim") + 1) % nodes.value(cat).dim():
        return None
    while (linear := nodes.sole_reader(flat)) and op(linear) is aten.reshape:
        flat = linear
    if linear is None or linear.target not in _MATMULS or linear.kwargs:
        return None
    arguments: Any = linear.args
    *bias, x, weight = arguments
    if x is not flat or flat in (*bias, weight) or nodes.shape(flat)[1] != nodes.shape(cat)[-1]:
        return None
    row_bytes = [nodes.shape(part)[-1] * nodes.dtype(cat).itemsize for part in parts]
    aligned = all(isinstance(count, int) and count % _ALIGNED_BYTES == 0 for count in row_bytes)
    origins = (origin for part in parts for origin in nodes.origins(part, _KEEPS_VALUES))
    if not aligned or not any(map(is_attention, origins)):
        return None
    shapes = [(nodes.shape(flat)[0], nodes.shape(part)[-1]) for part in parts]
    rows = [View(p, ((aten.reshape.default, (s,)),), s) for p, s in zip(parts, shapes, strict=True)]
    form = LinearOfParts(View.whole(*bias) if bias else None, tuple(rows), View.whole(weight))
    output = Output.reshaped(linear, 0, nodes.shape(linear))
    return Site(form, (output,), (Subject.of("concat", cat),), frozenset({cat}))


def _matmuls_before(cat: Node) -> Site[Concat] | None:
    """The matmuls whose outputs, one after the other, are `cat`, if it goes into attention."""
    if not any(map(is_attention, nodes.consumers(cat, nodes.is_view))):
        return None
    dim = argument(cat, "dim") % nodes.value(cat).dim()
    if product(nodes.shape(cat)[:dim]) != 1 or not is_row_major(cat):
        return None  # in a batch, the rows of one matmul lie apart
    matmuls: dict[Any, None] = {}
    for part in argument(cat, "tensors"):
        while op(part) in (aten.reshape, aten.alias) and nodes.sole_reader(part):
            part = part.args[0]
        if part.target not in _WRITE_ANYWHERE or not nodes.sole_reader(part) or part in matmuls:
            return None
        matmuls[part] = None
    rows, widths = zip(*map(nodes.shape, matmuls), strict=True)
    if len(set(widths)) != 1 or matmuls.keys() == set(argument(cat, "tensors")):
        return None
    output = Output.reshaped(cat, 0, (as_size(sum(rows)), widths[0]))
    return Site(
        JoinedRows(tuple(map(View.whole, matmuls))), (output,), (Subject.of("concat", cat),)
    )


def _is_uniform(cat: Node) -> bool:
    if not nodes.is_real(cat) or 0 in nodes.shape(cat):
        return False
    whole, parts = nodes.value(cat), [nodes.value(each) for each in argument(cat, "tensors")]
    return all((part.dtype, part.dim()) == (whole.dtype, whole.dim()) for part in parts)
