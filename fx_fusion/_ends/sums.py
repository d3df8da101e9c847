"""`fx_fusion::sum_runs`: one launch that finishes all the sums of a backward op.

Inductor would take one or two launches for each.
"""

import math

import torch
from torch import Tensor

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.gradient import SumRuns
from fx_fusion._library import checks
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling, Work, widest_vector

_THREADS = 256
_STRIP = 32  # the most columns for one block, which are one cache line
_LOADS = 8  # that a thread keeps in flight


class SumRunsFamily(Family[SumRuns[Strided]]):
    name = "sum_runs"
    form_type = SumRuns
    join_dim = -1
    twin_returns = True

    def check(self, form: SumRuns[Strided]) -> None:
        for piece in form.pieces:
            x = piece.x
            checks.check_dtype(x.name, x.dtype, (torch.float32,))
            checks.check_dtype("dtype", piece.dtype, ACTIVATION_DTYPES)
            fits = len(x.shape) == 3 and x.shape[1] > 0
            require(fits, x.name, "[groups, runs, columns], with a run or more", list(x.shape))

    def results(self, form: SumRuns[Strided]) -> list[tuple[Result, list[Strided]]]:
        return [(Result.dense(each.x.shape[::2], each.dtype), []) for each in form.pieces]

    def reference(self, form: SumRuns[Tensor]) -> list[list[Tensor]]:
        return [[piece.x.sum(1)] for piece in form.pieces]

    def add_tasks(
        self, program: Program, form: SumRuns[Strided], outputs: list[list[Strided]]
    ) -> None:
        for piece, (out,) in zip(form.pieces, outputs, strict=True):
            width = math.gcd(_STRIP, out.shape[-1])
            x, out = (_in_strips(each, width) for each in (piece.x, out.permute((1, 0, 2))))
            work = Work(x.shape[:3], width, widest_vector(x.dtype.itemsize, width), 1, _LOADS)
            lanes = work.slots
            tiling = Tiling(work, _THREADS, lanes, 1, _LOADS, groups=_THREADS // lanes)
            tensors = program.activation(x), program.operand(out)
            program.add_task(template("SumRuns", program.tile(tiling), *tensors), tiling)


def _in_strips(x: Strided, width: int) -> Strided:
    """`[groups, runs, columns]` as `[groups, strips, runs, width]`."""
    return x.in_strips(width).permute((0, 2, 1, 3))


functional = SumRunsFamily().define_op(in_place=False)
