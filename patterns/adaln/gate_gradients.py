"""The backward of a gated residual that no norm follows, as at the end of a block.

Inductor reads the gradient once for the branch, once for the gate and once for the branch's bias.

Before                                  After
    branch = g * gate                       branch, sums = adaln_backward(g, x, gate)
    total = (g * x).sum(1)                  total = sum_runs(sums)
"""

from collections.abc import Container, Iterator
from typing import Any

from torch.fx import Node

from fx_fusion._forms.common import Coefficient
from fx_fusion._forms.form import Role, tensors_of
from fx_fusion._forms.gradient import Gradient
from fx_fusion._fusions.adaln.form import AdaLNBackward, BranchBackward, RowsBackward
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.calls import calls_in
from fx_fusion.patterns.ends.sums import are_stored_anyway, may_be_empty
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject

_Site = Site[AdaLNBackward[View]]


def find_gate_gradients(scan: Scan) -> Iterator[_Site]:
    """Only for rows like those of a fused site, for which the kernel has been chosen already."""
    forms = tuple(
        x.form for x in calls_in(scan.graph).values() if isinstance(x.form, AdaLNBackward)
    )
    fused = {_kind(x.node) for x in tensors_of(forms, Role.INPUT)}
    for total in scan.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        sites = (site for site in _sites_at(total, fused) if site.replaced[1] not in scan.claimed)
        if site := next(sites, None):
            scan.claimed.update(site.replaced)
            yield site


def _sites_at(total: Node, kinds: Container[Any]) -> Iterator[_Site]:
    product = argument(total, "self")
    if not (factors := _factors(product)) or _kind(product) not in kinds:
        return
    shape = nodes.shape(product)
    if len(shape) != 3 or may_be_empty(product) or nodes.sole_reader(product) is not total:
        return
    row = (shape[0], 1, shape[2])
    is_over_tokens = (nodes.shape(total), _kind(total)) == (row, _kind(product))
    if not is_over_tokens or any(nodes.shape(x) != shape for x in factors):
        return
    for gradient, x in zip(factors, reversed(factors), strict=True):
        for branch in (each for each in gradient.users if each is not product):
            for gate in (each for each in _factors(branch) if each is not gradient):
                if nodes.shape(gate) == row and are_stored_anyway(branch, gradient, x):
                    yield _site(gradient, x, gate, branch, total)


def _site(gradient: Node, x: Node, gate: Node, branch: Node, total: Node) -> _Site:
    asked, factor = Gradient(0, nodes.dtype(total)), Coefficient((View.whole(gate),))
    step = BranchBackward(asked, View.whole(x), None, factor, Gradient(None, sums=1))
    form = AdaLNBackward((RowsBackward((), None, passed=View.whole(gradient), branch=step),))
    outputs = (Output.reshaped(end, at, nodes.shape(end)) for at, end in ((1, total), (0, branch)))
    return Site(form, tuple(outputs), (Subject.of("gate_gradient", branch),))


def _kind(x: Node) -> Any:
    return nodes.shape(x)[-1:], nodes.dtype(x), nodes.value(x).device


def _factors(node: Node) -> list[Node]:
    """Two tensors of the product's width, dtype and device, or none."""
    factors = node.all_input_nodes if node.target is aten.mul.Tensor else []
    alike = [x for x in factors if nodes.is_real(x) and _kind(x) == _kind(node)]
    return alike if len(alike) == 2 else []
