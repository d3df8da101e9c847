"""What the fusions have in common that build a sum of matmuls."""

from typing import Any

from torch.fx import Node

from fx_fusion._forms.form import map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.linear import Linear


def emit_sum(op: Any, linear: Linear[View], build: Builder, *, gelu: bool = False) -> Node:
    """`op` is one that `is_a_sum` knows."""
    form = map_tensors(linear, lambda view, _: build.tensor(view))
    # The scale goes on the narrow side of its matmul.
    xs = [build.call(aten.mul.Tensor, p.x, p.scale) if p.scale else p.x for p in form.products]
    weights, alphas = ([getattr(p, name) for p in form.products] for name in ("weight", "alpha"))
    return build.call(op, form.addend, xs, weights, alphas, gelu)
