"""`fx_fusion::attention_merge` and its twin."""

from torch import Tensor

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._fusions.attention.form import AttentionMerge
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Work, tile, widest_vector

_CHUNKS = 2


class MergeFamily(Family[AttentionMerge[Strided]]):
    name = "attention_merge"
    form_type = AttentionMerge
    join_dim = 0
    twin_returns = False

    def check(self, form: AttentionMerge[Strided]) -> None:
        x = form.x
        require(2 <= len(x.shape) <= 4, x.name, "2 to 4 dimensions", list(x.shape))
        checks.check_dtype(x.name, x.dtype, ACTIVATION_DTYPES)
        checks.check_width(x.name, x.shape[-1])
        checks.check_input(*form.as_source(), x.shape)

    def results(self, form: AttentionMerge[Strided]) -> list[tuple[Result, list[Strided]]]:
        return [(Result.dense(form.x.shape, form.x.dtype), [form.x])]

    def reference(self, form: AttentionMerge[Tensor]) -> list[list[Tensor]]:
        return [[reference.read(*form.as_source())]]

    def add_tasks(
        self, program: Program, form: AttentionMerge[Strided], outputs: list[list[Strided]]
    ) -> None:
        ((out,),), (*rows, width) = outputs, form.x.shape
        sizes, vector = (1, 1, *rows)[-3:], widest_vector(form.x.dtype.itemsize, width)
        (tiling,) = tile([Work(sizes, width, vector, _CHUNKS, 1)])
        ends = program.activation(*form.as_source()), program.activation(out)
        task = template("AttentionMerge", program.tile(tiling), *ends, out.slot == form.x.slot)
        program.add_task(task, tiling)


attention_merge, attention_merge_ = MergeFamily().define()
