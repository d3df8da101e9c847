"""The concatenations beside attention that only move data.

Before                                          After
    v = cat([view(text_v), view(image_v)], 1)       v = view(cat([text_v, image_v]))
    out = cat([attention, mlp], -1) @ weight        out = linear_cat([attention, mlp], weight)

In the first, Inductor then has each matmul write straight into its part of the result.
"""

import operator
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from torch.fx import Node

from fx_fusion._forms.form import Form, T, tensors_of
from fx_fusion._torch.graphs import argument, example_size
from fx_fusion.patterns.algebra.views import View, is_row_major
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, is_attention, op
from fx_fusion.patterns.graph.readers import SCALED_MATMULS
from fx_fusion.patterns.graph.sizes import as_size, product
from fx_fusion.patterns.linear import Linear, Product, is_a_sum, linear_at
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject

_MATMULS = (aten.mm.default, aten.addmm.default, *(each.default for each in SCALED_MATMULS))
_AFTER_A_MATMUL = {*nodes.RESHAPES, *nodes.COPIES, aten.add, aten.mul}
_KEEPS_VALUES = {*nodes.RESHAPES, *nodes.SLICES, aten.permute, aten.clone, operator.getitem}
_ALIGNED_BYTES = 16  # cuBLAS is slow on a slice of the weight that starts anywhere else
_UNALIGNED = f"the rows of its parts are no fixed multiple of {_ALIGNED_BYTES} bytes"
_NOT_MATMULS = "its parts do not come straight from cuBLAS, as with quantised weights"
_OTHER_MATMUL = "its layer cannot be split into two matmuls, as with quantised weights"
_ROWS_APART = "the rows of each part lie apart in it, as in a batch of more than one"


@dataclass(frozen=True)
class JoinedRows(Form, Generic[T], stored=False):
    """`cat(matmuls)`."""

    matmuls: tuple[T, ...]


Concat = JoinedRows[View] | Linear[View] | Product[View]
_Found = Site[Concat] | Declined


def find_concat(scan: Scan) -> Iterator[_Found]:
    for cat in scan.graph.find_nodes(op="call_function", target=aten.cat.default):
        if _is_uniform(cat):
            yield from _layers_after(cat) or _matmuls_before(cat)


def _layers_after(cat: Node) -> list[_Found]:
    """The linear layers that alone read `cat`, if that joins attention with something else."""
    parts, subjects = argument(cat, "tensors"), (Subject.of("concat", cat),)
    if len(parts) != 2 or (argument(cat, "dim") + 1) % nodes.value(cat).dim():
        return []
    origins = (origin for part in parts for origin in nodes.origins(part, _KEEPS_VALUES))
    if not any(map(is_attention, origins)):
        return []
    layers = nodes.consumers(cat, lambda user: op(user) is aten.reshape)
    forms = [form for layer in layers if (form := _of_parts(layer, cat))]
    if len(forms) < len(layers):
        return [Declined(subjects, _OTHER_MATMUL)] if any(map(_is_other_matmul, layers)) else []
    row_bytes = [nodes.shape(part)[-1] * nodes.dtype(cat).itemsize for part in parts]
    if not all(isinstance(count, int) and count % _ALIGNED_BYTES == 0 for count in row_bytes):
        return [Declined(subjects, _UNALIGNED)] if layers else []
    outputs = [Output.reshaped(layer, 0, nodes.shape(layer)) for layer in layers]
    return [
        Site(form, (output,), subjects, frozenset({cat}), is_second_result=number > 0)
        for number, (form, output) in enumerate(zip(forms, outputs, strict=True))
    ]


def _of_parts(layer: Node, cat: Node) -> Linear[View] | None:
    """The layer, if it reads the rows of `cat` once, with the parts in their place."""

    def is_cat(view: View) -> bool:
        return cat in nodes.origins(view.node, (aten.reshape,))

    if (linear := linear_at(layer)) is None or sum(map(is_cat, tensors_of(linear))) != 1:
        return None
    whole = next((each for each in linear.products if is_cat(each.x)), None)
    if whole is None or whole.x.shape[1] != nodes.shape(cat)[-1]:
        return None
    parts, start = [], 0
    for part in argument(cat, "tensors"):
        width = nodes.shape(part)[-1]
        shape, rows = (whole.x.shape[0], width), (0, start, start := start + width)
        x = View(part, ((aten.reshape.default, (shape,)),), shape)
        weight = View(
            whole.weight.node, ((aten.slice.Tensor, rows),), (width, whole.weight.shape[1])
        )
        parts.append(Product(x, weight, whole.alpha))
    if is_a_sum(layer):  # each partial sum is rounded, so the narrowest part goes first
        parts.sort(key=lambda each: example_size(each.x.shape[1]))
    return linear.with_products([p for p in linear.products if p is not whole] + parts)


def _matmuls_before(cat: Node) -> list[_Found]:
    """The matmuls whose outputs, one after the other, are `cat`, if it goes into attention."""
    if not any(map(is_attention, nodes.consumers(cat, nodes.is_view))):
        return []
    parts, subjects = argument(cat, "tensors"), (Subject.of("concat", cat),)
    matmuls = [_before(part, (aten.reshape, aten.alias)) for part in parts]
    if not all(_is_matmul(_before(each, _AFTER_A_MATMUL)) for each in matmuls):
        return []
    if len(set(matmuls)) < len(parts) or len(parts) < 2 or matmuls == list(parts):
        return []
    if not all(map(_writes_anywhere, matmuls)):
        return [Declined(subjects, _NOT_MATMULS)]
    dim = argument(cat, "dim") % nodes.value(cat).dim()
    rows, widths = zip(*map(nodes.shape, matmuls), strict=True)
    if product(nodes.shape(cat)[:dim]) != 1 or not is_row_major(cat) or len(set(widths)) != 1:
        return [Declined(subjects, _ROWS_APART)]
    output = Output.reshaped(cat, 0, (as_size(sum(rows)), widths[0]))
    return [Site(JoinedRows(tuple(map(View.whole, matmuls))), (output,), subjects)]


def _before(node: Node, ops: Container[Any]) -> Node:
    """Back through first arguments, as far as one that something else reads."""
    for origin in nodes.origins(node, ops):
        if not nodes.sole_reader(node := origin):
            break
    return node


def _is_matmul(node: Node) -> bool:
    is_any = node.target in _MATMULS or is_a_sum(node) or _is_other_matmul(node)
    return is_any and nodes.sole_reader(node) is not None


def _is_other_matmul(node: Node) -> bool:
    """Such as `_int_mm`, or a library's `gemm_4bit`. The name only earns a row in the report."""
    name = str(getattr(op(node), "__name__", "")) if node.op == "call_function" else ""
    return not {"mm", "gemm", "matmul"}.isdisjoint(name.split("_")) and node.target not in _MATMULS


def _writes_anywhere(node: Node) -> bool:
    if is_a_sum(node):  # one with a whole matrix for its addend goes in place
        addend = argument(node, "addend")
        return addend is None or nodes.value(addend).dim() == 1
    return node.target in _MATMULS


def _is_uniform(cat: Node) -> bool:
    if not nodes.is_real(cat) or 0 in nodes.shape(cat):
        return False
    whole, parts = nodes.value(cat), [nodes.value(each) for each in argument(cat, "tensors")]
    return all((part.dtype, part.dim()) == (whole.dtype, whole.dim()) for part in parts)
