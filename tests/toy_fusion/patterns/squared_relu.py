"""`relu(x)²`, of a tensor with three dimensions."""

from fx_fusion._fusions.squared_relu.form import SquaredRelu
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.sites.site import Output, Site, Subject


def find_squared_relu(scan):
    for node in scan.graph.find_nodes(op="call_function", target=aten.pow.Tensor_Scalar):
        relu, exponent = node.args
        if nodes.op(relu) is aten.relu and exponent == 2:
            form, shape = SquaredRelu(View.whole(relu.args[0])), nodes.shape(node)
            output = Output.reshaped(node, result=0, shape=shape)
            subject = Subject.of("squared_relu", node)
            site = Site(form, (output,), (subject,), core=frozenset({relu}))
            yield site.unless(None if len(shape) == 3 else "it has no batch")
