"""Ties the finder to the op."""

from fx_fusion._forms import codec
from fx_fusion._fusions.fusion import Phase, register
from fx_fusion._fusions.kernel import KernelFusion
from fx_fusion._fusions.squared_relu.form import SquaredRelu
from fx_fusion._fusions.squared_relu.op import functional
from fx_fusion.patterns.squared_relu import find_squared_relu


@register(Phase.ACTIVATIONS, "squared_relu")
class SquaredReluFusion(KernelFusion):
    is_differentiable = True
    counted = ("squared_relu",)

    def find(self, scan):
        return find_squared_relu(scan)

    def row_width(self, form):
        return form.x.shape[-1]

    def example(self, draw):
        return functional(*codec.arguments(SquaredRelu(draw(2, 33, 256))))[0]
