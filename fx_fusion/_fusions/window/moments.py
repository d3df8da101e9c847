"""`fx_fusion::group_moments`: the first of a GroupNorm's two passes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_fusion._fusions.window import pixels
from fx_fusion._fusions.window.form import Moments
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import Program, divisor, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import MOST_THREADS, WARP, Tiling, Work, widest_vector

MOST_RUNS = 512  # of an image. A card holds about as many blocks
_MOST_CHANNELS = 4096  # each has two floats of shared memory
_THREADS = 256
_LOADS = 4  # that a thread keeps in flight


def most_channels(dtype: torch.dtype, channels: int) -> int:
    """Each vector of a pixel has a thread."""
    return min(_MOST_CHANNELS, MOST_THREADS * widest_vector(dtype.itemsize, channels))


class MomentsFamily(Family[Moments[Strided]]):
    name = "group_moments"
    form_type = Moments
    join_dim = 1
    twin_returns = False

    def check(self, form: Moments[Strided]) -> None:
        x, groups = form.pixels.x, form.groups
        pixels.check(form.pixels)
        channels = x.shape[-1]
        most = most_channels(x.dtype, channels)
        require(channels <= most, x.name, f"at most {most} channels", channels)
        require(groups > 0 and channels % groups == 0, "groups", f"a divisor of {channels}", groups)
        require(0 < form.runs <= MOST_RUNS, "runs", f"1 to {MOST_RUNS}", form.runs)

    def results(self, form: Moments[Strided]) -> list[tuple[Result, list[Strided]]]:
        shape = (form.pixels.x.shape[0], form.groups, 3, form.runs)
        return [(Result.dense(shape, torch.float32), []), *pixels.kept(form.pixels)]

    def reference(self, form: Moments[Tensor]) -> list[list[Tensor]]:
        whole = pixels.read(form.pixels)
        x = whole.flatten(1, 3).double()
        length = -(-x.shape[1] // form.runs)

        def in_runs(values: Tensor) -> Tensor:
            padded = F.pad(values, (0, 0, 0, length * form.runs - x.shape[1]))
            return padded.unflatten(2, (form.groups, -1)).unflatten(1, (form.runs, length))

        def total(values: Tensor) -> Tensor:
            return values.sum((2, 4), keepdim=True)

        values, is_real = in_runs(x), in_runs(torch.ones_like(x))
        mean = total(values) / total(is_real).clamp_min(1)
        parts = total(is_real), mean, total((is_real * (values - mean)).square())
        moments = torch.cat(parts, -1).squeeze(2).movedim(1, -1)
        return [[moments], *([[whole]] if form.pixels.kept else [])]

    def add_tasks(
        self, program: Program, form: Moments[Strided], outputs: list[list[Strided]]
    ) -> None:
        x, ((out,), *kept) = form.pixels.x, outputs
        images, frames, height, width, channels = x.shape
        count = frames * height * width
        require(count < 2**31, x.name, "fewer than 2**31 pixels in an image", count)
        vector = widest_vector(x.dtype.itemsize, channels)
        lanes = channels // vector
        threads = math.ceil(lanes * max(1, _THREADS // lanes) / WARP) * WARP
        work = Work((form.runs, images, 1), channels, vector, _LOADS, 1)
        tiling = Tiling(work, threads, threads, _LOADS, 1, 1)
        at = program.words(count, -(-count // form.runs), *divisor(width), *divisor(height))
        source = pixels.source_type(program, form.pixels)
        ends = source, program.activation(kept[0][0] if kept else None), program.scalars(out)
        task = template("GroupMoments", program.tile(tiling), at, channels // form.groups, *ends)
        program.add_task(task, tiling)


group_moments = MomentsFamily().define_op(in_place=False)
