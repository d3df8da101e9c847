"""A layer with low-rank adapters, such as LoRAs, beside it.

Before                                  After
    base = addmm(bias, x, weight)           low = x @ down
    out = base + (x @ down @ up) * s        out = linear_sum(bias, [low, x], [up, weight], [s, 1])

An fp8 matmul is the addend, and is added to in place. Beside any other base, only `s` goes into the
adapter's matmul, and a kernel's source can take the sum.

In a backward graph, the gradients that reach one tensor from several layers are such a sum too, and
`s` moves from the incoming gradient into the two matmuls that read it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._torch.graphs import Stage, argument, example_size
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.readers import SCALED_MATMULS
from fx_fusion.patterns.linear import Linear, Product, linear_at
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject

_DOWN = (aten.mm, aten.bmm)
_LAYOUT = (aten.reshape, aten.permute)
_MOST_FACTORS = 3
_MOST_GRADIENTS = 16
_SMALL_TERM = 8  # a product this many times shallower than another is an adapter's
_DEEPEST_BASE = 24  # steps from its input, through a quantiser, a matmul and its scales


def find_linear_sums(scan: Scan) -> Iterator[Site[Linear[View]]]:
    inner, is_backward = set[Node](), scan.trains and scan.stage is Stage.BACKWARD
    for add in reversed(scan.graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        if add not in inner:
            of_gradients = _sum_of_gradients(add, inner) if is_backward else None
            yield from [of_gradients] if of_gradients else _sites(add, inner)
    for mul in scan.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if is_backward and mul not in inner:
            yield from _readers_of_scaled(mul, inner)


def _sum_of_gradients(root: Node, inner: set[Node]) -> Site[Linear[View]] | None:
    """In float16, a partial sum could overflow where the whole does not."""
    adds: list[Node] = []
    matmuls, pending = [], [root]
    while pending and len(adds) < _MOST_GRADIENTS:
        node = pending.pop()
        is_own = node is root or nodes.sole_reader(node)
        if (
            not is_own
            or nodes.dtype(node) != nodes.dtype(root)
            or nodes.numel(node) != nodes.numel(root)
        ):
            return None
        if _is_plain_sum(node):
            adds.append(node)
            pending += map(_before_reshapes, reversed(node.all_input_nodes))
        else:
            matmuls.append(node)
    if pending or any(node.target is not aten.mm.default for node in matmuls):
        return None
    products = [
        Product(View.whole(argument(x, "self")), View.whole(argument(x, "mat2"))) for x in matmuls
    ]
    if len(set(map(_shape, products))) != 1 or nodes.dtype(root) == torch.float16:
        return None
    # Each partial sum is rounded, so the adapters' small terms go first.
    products.sort(key=_depth)
    is_even = _depth(products[-2]) * _SMALL_TERM > _depth(products[-1])
    readers = nodes.consumers(root, nodes.is_view)
    if is_even and all(nodes.namespace(each) != "fx_fusion" for each in readers):
        return None  # Inductor's float32 sum is more accurate, and no op of ours makes it a pass
    inner.update(adds, matmuls)
    return _site(root, Linear(None, tuple(products)))


def _depth(product: Product[View]) -> int:
    return example_size(product.x.shape[1])


def _readers_of_scaled(mul: Node, taken: set[Node]) -> Iterator[Site[Linear[View]]]:
    """If only matmuls read `x · s`, each can read `x`, and the product is no pass."""
    x, alpha = mul.args
    if not (isinstance(x, Node) and isinstance(alpha, int | float) and math.isfinite(alpha)):
        return
    readers = nodes.consumers(mul, lambda node: op(node) in _LAYOUT)
    is_plain = nodes.is_real(x) and all(each.target is aten.mm.default for each in readers)
    if not is_plain or not taken.isdisjoint(readers):
        return
    operands = [
        [_unscaled(argument(each, name), mul) for name in ("self", "mat2")] for each in readers
    ]
    if all(sum(view.node is x for view in pair) == 1 for pair in operands):
        for matmul, (left, right) in zip(readers, operands, strict=True):
            yield _site(matmul, Linear(None, (Product(left, right, float(alpha)),)))


def _unscaled(operand: Node, mul: Node) -> View:
    """If `operand` is a view of `mul`, the same view of what that scales."""
    *steps, start = nodes.origins(operand, _LAYOUT)
    if start is not mul:
        return View.whole(operand)
    ops = tuple(
        (
            step.target,
            (tuple(argument(step, "dims")) if op(step) is aten.permute else nodes.shape(step),),
        )
        for step in reversed(steps)
    )
    return View(mul.all_input_nodes[0], ops, nodes.shape(operand))


def _sites(root: Node, inner: set[Node]) -> Iterator[Site[Linear[View]]]:
    """Takes one adapter after another off the sum, until the base is left."""
    base, adapters = root, dict[Node, Product[View]]()
    while (base is root or nodes.sole_reader(base)) and (found := _last_adapter(base)):
        inner.add(base)
        rest, term, product = found
        base, adapters = _before_reshapes(rest), {term: product, **adapters}
    products = list(adapters.values())
    shapes = set(map(_shape, products))
    if len(shapes) == 1 and (linear := _base(base, root, *shapes)):
        # Each partial sum is rounded, so the small terms go first. In float16 that could overflow.
        is_safe = nodes.dtype(root) != torch.float16
        order = [*products, *linear.products] if is_safe else [*linear.products, *products]
        yield _site(root, linear.with_products(order))
    else:
        for term, each in adapters.items():
            if _reads_the_same(each, base):
                yield _site(term, Linear(None, (each,)))


def _reads_the_same(adapter: Product[View], base: Node) -> bool:
    """Two matmuls in a row are an adapter only beside a layer with the same input."""
    *_, down = nodes.origins(adapter.x.node, nodes.SAME_VALUES)
    inputs = nodes.origins(down.all_input_nodes[0], {*nodes.SAME_VALUES, aten.expand})
    return not nodes.nearby(base, lambda node: node.all_input_nodes, _DEEPEST_BASE).isdisjoint(
        inputs
    )


def _site(root: Node, linear: Linear[View]) -> Site[Linear[View]]:
    output = Output.reshaped(root, 0, _shape(linear.products[0]))
    return Site(linear, (output,), (Subject.of("linear_sum", root),))


def _shape(product: Product[View]) -> tuple[Any, Any]:
    return product.x.shape[0], product.weight.shape[1]


def _last_adapter(add: Node) -> tuple[Node, Node, Product[View]] | None:
    """`add` as something and an adapter's term, with the product that this term is."""
    if not _is_plain_sum(add):
        return None
    first, second = add.all_input_nodes
    for rest, term in ((first, second), (second, first)):
        is_whole = nodes.shape(term) == nodes.shape(rest) == nodes.shape(add)
        if is_whole and nodes.dtype(term) == nodes.dtype(add) and (product := _adapter(term)):
            return rest, term, product
    return None


def _is_plain_sum(node: Node) -> bool:
    operands = node.all_input_nodes
    is_sum = node.target is aten.add.Tensor and argument(node, "alpha") == 1
    return is_sum and len(operands) == 2 and all(map(nodes.is_real, operands))


def _adapter(term: Node) -> Product[View] | None:
    """`s · (x @ down) @ up`, of which nothing else reads a step after `down`."""
    node, alpha, scale = _before_reshapes(term), 1.0, None
    for _ in range(_MOST_FACTORS):
        if node.target is not aten.mul.Tensor or not nodes.sole_reader(node):
            break
        x, factor = sorted(node.args, key=lambda each: _is_one_number(each, node))
        if not isinstance(x, Node) or not _is_one_number(factor, node) or _is_one_number(x, node):
            return None
        if isinstance(factor, int | float):
            alpha *= factor
        elif isinstance(factor, Node) and scale is None:
            scale = View(factor, ((aten.reshape.default, ((),)),), ())
        else:
            return None
        node = _before_reshapes(x)
    if node.target is not aten.mm.default or not nodes.sole_reader(node):
        return None
    low, up = argument(node, "self"), argument(node, "mat2")
    *_, down = nodes.origins(low, nodes.SAME_VALUES)
    is_same = nodes.dtype(node) == nodes.dtype(term) and nodes.numel(node) == nodes.numel(term)
    if op(down) not in _DOWN or not is_same or not math.isfinite(alpha):
        return None
    return Product(View.whole(low), View.whole(up), float(alpha), scale)


def _is_one_number(factor: object, product: Node) -> bool:
    if isinstance(factor, Node):
        return nodes.is_real(factor) and nodes.numel(factor) == 1 != nodes.numel(product)
    return isinstance(factor, int | float)


def _base(node: Node, root: Node, shape: tuple[Any, Any]) -> Linear[View] | None:
    """The layer that the adapters are added to, if they can accumulate in its result."""
    if not nodes.sole_reader(node) or nodes.dtype(node) != nodes.dtype(root):
        return None
    if (linear := linear_at(node) or _with_bias_apart(node)) is not None:
        return linear if _shape(linear.products[0]) == shape else None
    is_fp8 = op(node) in SCALED_MATMULS and nodes.shape(node) == shape
    return Linear(View.whole(node), ()) if is_fp8 else None


def _with_bias_apart(add: Node) -> Linear[View] | None:
    """`x @ weight + bias`, as a layer is traced whose input has gaps."""
    if not _is_plain_sum(add):
        return None
    product, bias = add.all_input_nodes
    matmul = _before_reshapes(product)
    if matmul.target is not aten.mm.default or not nodes.sole_reader(matmul):
        return None
    is_row = nodes.shape(bias) == nodes.shape(matmul)[1:] == nodes.shape(product)[-1:]
    linear = linear_at(matmul)
    if linear and is_row and nodes.dtype(bias) == nodes.dtype(matmul):
        return replace(linear, addend=View.whole(bias))
    return None


def _before_reshapes(node: Node) -> Node:
    """Stops at a node that has another reader."""
    while op(node) in nodes.RESHAPES and nodes.sole_reader(node):
        node = node.all_input_nodes[0]
    return node
