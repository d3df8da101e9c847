"""A linear layer, whichever op computes it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Generic

from torch.fx import Node

from fx_fusion._forms.form import Form, Input, T
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten


@dataclass(frozen=True)
class Product(Form, Generic[T], stored=False):
    """`alpha · (scale · x) @ weight`, where `scale` is one number in a tensor."""

    x: Input[T]
    weight: T
    alpha: float = 1.0
    scale: T | None = None


@dataclass(frozen=True)
class Linear(Form, Generic[T], stored=False):
    """`addend`, which is a bias or a whole matrix, and the products, added in this order."""

    addend: T | None
    products: tuple[Product[T], ...]

    def with_products(self, products: list[Product[T]]) -> Linear[T]:
        return replace(self, products=tuple(products))


def is_a_sum(node: Node) -> bool:
    """Whether an op of ours computes `addend + Σ alpha · x @ weight` there."""
    return nodes.namespace(node) == "fx_fusion" and argument(node, "alphas") is not None


def is_lone_product(node: Node) -> bool:
    """Such a sum of one term, which is an adapter that could not accumulate in its base."""
    return is_a_sum(node) and argument(node, "addend") is None and len(argument(node, "xs")) == 1


def linear_at(node: Node) -> Linear[View] | None:
    arguments: Any = node.args
    if not nodes.is_real(node):
        return None
    if node.target is aten.mm.default:
        addend, products = None, [arguments]
    elif node.target is aten.addmm.default:
        addend, products = arguments[0], [arguments[1:3]]
        is_plain = argument(node, "alpha") == argument(node, "beta") == 1
        if not is_plain or nodes.shape(addend) != nodes.shape(node)[1:]:
            return None
    elif is_a_sum(node) and not argument(node, "gelu"):
        addend, products = arguments[0], list(zip(*arguments[1:4], strict=True))
    else:
        return None
    return Linear(
        None if addend is None else View.whole(addend),
        tuple(Product(View.whole(x), View.whole(w), *alpha) for x, w, *alpha in products),
    )
