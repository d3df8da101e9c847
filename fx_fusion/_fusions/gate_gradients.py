"""The backward of a gated residual that no norm follows, as at the end of a block.

Inductor reads the gradient once for the branch, once for the gate and once for the branch's bias.

Before                                  After
    branch = g * gate                       branch, sums = adaln_backward(g, x, gate)
    total = (g * x).sum(1)                  total = sum_runs(sums)
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fx_fusion._forms import (
    AdaLNBackward,
    BranchBackward,
    Coefficient,
    Gradient,
    RowsBackward,
    Runs,
    codec,
)
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.summed import pays, replace_by_sum
from fx_fusion._library.backward.adaln import functional as backward
from fx_fusion._library.backward.runs import length_for
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten


@dataclass(frozen=True)
class _Gated:
    gradient: Node
    x: Node
    gate: Node
    branch: Node
    total: Node

    @property
    def anchor(self) -> Node:
        return max(self.branch, self.total)


def fuse_gate_gradients(graph: Graph) -> None:
    """Only for rows like those of a fused site, for which the kernel has been chosen already."""
    calls = graph.find_nodes(op="call_function", target=backward)
    fused = {_kind(x) for call in calls for x in argument(call, "inputs")}
    if not fused:
        return
    build, first_write = Builder(graph), nodes.first_write(graph)
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        site = next(_sites_at(total), None)
        fits = site and _kind(site.gradient) in fused and site.anchor < first_write
        if site and fits and pays(site.branch, site.gradient, site.x):
            _replace(site, build)


def _kind(x: Node) -> Any:
    return nodes.shape(x)[-1:], nodes.dtype(x), nodes.value(x).device


def _factors(node: Node) -> list[Node]:
    """Two tensors of the product's width, dtype and device, or none."""
    factors = node.all_input_nodes if node.target is aten.mul.Tensor else []
    alike = [x for x in factors if nodes.is_real(x) and _kind(x) == _kind(node)]
    return alike if len(alike) == 2 else []


def _sites_at(total: Node) -> Iterator[_Gated]:
    product = argument(total, "self")
    shape, factors = nodes.shape(product), _factors(product)
    may_be_empty = 0 in shape or free_unbacked_symbols(nodes.value(product))
    if len(shape) != 3 or may_be_empty or nodes.sole_reader(product) is not total:
        return
    row = (shape[0], 1, shape[2])
    is_over_tokens = (nodes.shape(total), _kind(total)) == (row, _kind(product))
    if not is_over_tokens or any(nodes.shape(x) != shape for x in factors):
        return
    for gradient, x in zip(factors, reversed(factors), strict=True):
        for branch in gradient.users:
            gates = (each for each in _factors(branch) if each is not gradient)
            for gate in gates if branch is not product else ():
                site = _Gated(gradient, x, gate, branch, total)
                is_in_order = all(user > site.anchor for user in (*branch.users, *total.users))
                if nodes.shape(gate) == row and nodes.value(branch).is_contiguous() and is_in_order:
                    yield site


def _replace(site: _Gated, build: Builder) -> None:
    dtype, gate = nodes.dtype(site.total), Coefficient((site.gate,))
    branch = BranchBackward(Gradient(0, dtype), site.x, None, gate, Gradient(None, sums=1))
    pieces = (RowsBackward((), None, passed=site.gradient, branch=branch),)

    build.anchor, build.origin = site.anchor, site.branch
    call = build.call(
        backward,
        *codec.arguments(AdaLNBackward(pieces, length_for([nodes.value(site.gradient)], -2))),
    )
    stored, sums = (build.call(operator.getitem, call, number) for number in (0, 1))
    replace_by_sum(site.total, Runs(sums, dtype), build)
    build.replace(site.branch, stored)
    nodes.erase_unused([site.branch, site.total])
