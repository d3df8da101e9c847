"""The backward of a GELU behind a bias that is learned.

Inductor makes it one reduction down the columns, which reaches three quarters of the roof.

Before                                  After
    dx = g * slope(x)                       dx, sums = activation_backward(g, x)
    bias = dx.reshape(-1, columns).sum(0)   bias = sum_runs(sums)
"""

from collections.abc import Iterator

from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.gradient import Gradient
from fx_fusion._fusions.linear_gelu.form import ActivationBackward, ColumnsBackward
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.unproved import trying
from fx_fusion.patterns.algebra.views import View, is_row_major
from fx_fusion.patterns.ends.slopes import slope_at
from fx_fusion.patterns.ends.sums import are_stored_anyway, sum_of_rows
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject

_VECTOR = 8  # narrower accesses would be slower than Inductor's


def find_gelu_gradients(scan: Scan) -> Iterator[Site[ActivationBackward[View]]]:
    """Only on a device where the graph has a fused site already."""
    devices = {nodes.value(call.all_input_nodes[0]).device for call in nodes.our_calls(scan.graph)}
    for total in scan.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        *_, result = nodes.origins(argument(total, "self"), nodes.RESHAPES)
        is_bias = _fits(result) and sum_of_rows(result, -2) is total
        if is_bias and nodes.value(result).device in devices:
            with trying("GELU's backward", result):
                match = slope_at(result)
                if are_stored_anyway(result, match.gradient, match.x):
                    asked = Gradient(0, nodes.dtype(result), sums=1)
                    gradient, x = View.whole(match.gradient), View.whole(match.x)
                    form = ActivationBackward(
                        (ColumnsBackward(gradient, asked, x, match.function),)
                    )
                    ends = (1, total), (0, result)
                    outputs = tuple(Output.reshaped(end, at, nodes.shape(end)) for at, end in ends)
                    yield Site(form, outputs, (Subject.of("gelu_gradient", result),))


def _fits(result: Node) -> bool:
    if not nodes.is_real(result) or nodes.dtype(result) not in ACTIVATION_DTYPES:
        return False
    shape = nodes.shape(result)
    is_rows = len(shape) in (2, 3) and isinstance(shape[-1], int) and shape[-1] % _VECTOR == 0
    return is_rows and is_row_major(result)
