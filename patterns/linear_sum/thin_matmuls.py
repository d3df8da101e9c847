"""Thin matmuls of one large tensor, as in the adapters of Q, K and V. Each is a pass over it.

Before                      After
    a = x @ first               both = x @ cat([first, second], 1)
    b = x @ second              a, b = both.split(widths, 1)

The gradients of `first` and `second` are such matmuls too, of `x` transposed.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, Generic

from torch.fx import Graph, Node

from fx_fusion._forms.form import Form, Input, T
from fx_fusion._torch.graphs import argument, example_size
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.sites.site import Output, Site, Subject

THIN = 128  # the most columns with which a matmul waits for memory
LARGE = 2**21  # the elements from which a pass takes longer than the small copies that spare it
_LEAST_NARROWING = 8  # so that the results are small beside the tensor
_MOST_ABREAST = 4


@dataclass(frozen=True)
class Abreast(Form, Generic[T], stored=False):
    """`x @ other` for each other, or with `is_on_the_right` each `other @ x`."""

    x: Input[T]
    others: tuple[T, ...]
    is_on_the_right: bool


def find_thin_matmuls(graph: Graph, taken: Container[Node]) -> Iterator[Site[Abreast[View]]]:
    groups: dict[Any, list[Node]] = defaultdict(list)
    for matmul in graph.find_nodes(op="call_function", target=aten.mm.default):
        for side, x in enumerate(_operands(matmul)):
            if matmul not in taken and _is_a_pass_over(x, matmul, side):
                *_, source = nodes.origins(x, nodes.RESHAPES)
                groups[source, nodes.shape(x), side].append(matmul)
                break
    for (*_, side), matmuls in groups.items():
        for start in range(0, len(matmuls) - 1, _MOST_ABREAST):
            yield _site(matmuls[start : start + _MOST_ABREAST], side)


def _operands(matmul: Node) -> tuple[Node, Node]:
    return argument(matmul, "self"), argument(matmul, "mat2")


def _is_a_pass_over(x: Node, matmul: Node, side: int) -> bool:
    """cuBLAS is slow on columns that fill no 16 bytes."""
    columns = nodes.shape(matmul)[1 - side]
    if not (nodes.is_real(x) and isinstance(columns, int) and columns in range(8, THIN + 1, 8)):
        return False
    rows, depth = (example_size(nodes.shape(x)[dim]) for dim in (side, 1 - side))
    return rows > 1 and rows * depth >= LARGE and depth >= _LEAST_NARROWING * columns


def _site(matmuls: list[Node], side: int) -> Site[Abreast[View]]:
    others = tuple(View.whole(_operands(each)[1 - side]) for each in matmuls)
    form = Abreast(View.whole(_operands(matmuls[0])[side]), others, bool(side))
    outputs = (Output.reshaped(each, at, nodes.shape(each)) for at, each in enumerate(matmuls))
    return Site(form, tuple(outputs), (Subject.of("thin_matmuls", matmuls[0]),))
