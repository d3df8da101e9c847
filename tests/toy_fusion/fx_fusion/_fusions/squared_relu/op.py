"""`fx_fusion::squared_relu` and its in-place twin."""

from fx_fusion._ends import sinks
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._fusions.squared_relu.form import SquaredRelu
from fx_fusion._library import checks
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import template
from fx_fusion._runtime.tiling import Work, tile, widest_vector


class SquaredReluFamily(Family):
    name = "squared_relu"
    form_type = SquaredRelu
    join_dim = -2
    twin_returns = False

    def check(self, form):
        x = form.x
        checks.check_dtype(x.name, x.dtype, ACTIVATION_DTYPES)
        checks.require(len(x.shape) == 3, x.name, "3 dimensions", list(x.shape))

    def results(self, form):
        return [(Result.dense(form.x.shape, form.x.dtype), [form.x])]

    def reference(self, form):
        return [[form.x.float().relu().square()]]

    def add_tasks(self, program, form, outputs):
        (*rows, width), ((out,),) = form.x.shape, outputs  # one result, of one piece
        vector = widest_vector(form.x.dtype.itemsize, width)
        (tiling,) = tile([Work((1, *rows), width, vector, chunks=2, items=1)])
        ends = program.activation(form.x), sinks.plain(program, out)
        program.add_task(template("SquaredRelu", program.tile(tiling), *ends), tiling)


functional, in_place = SquaredReluFamily().define()
