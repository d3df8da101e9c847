"""The kernels of `csrc/bodies/winograd.cuh`. Each writes to its last tensors, which it is given."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fx_fusion._library.plan_cache import PlanCache
from fx_fusion._library.submitter import Submitter
from fx_fusion._runtime.program import Launch, Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling, Work, tile

Spell = Callable[..., None]  # takes a program, the layouts of the tensors, and any numbers

_MOST_LANES = 256  # more threads on a row would leave each too few registers
_VECTOR = 4  # channels of a thread, which holds them for a whole patch


class Refused(Exception):
    """NVRTC or the driver did not take a kernel, and the user has been told."""


class Step(Submitter):
    name = "winograd"

    def __init__(self, _: int, tensors: Sequence[Tensor], call: Any, pointers: list[int]) -> None:
        (self._spell, *self._numbers), self.device = call, tensors[0].device
        pairs = enumerate(zip(tensors, pointers, strict=True))
        self._layouts = [Strided.of(x, slot, "", pointer) for slot, (x, pointer) in pairs]

    def launch(self) -> Launch:
        program = Program(self.name, len(self._layouts))
        self._spell(program, *self._layouts, *self._numbers)
        return program.finish()

    def start(self, tensors: list[Tensor], pointers: list[int]) -> None:
        if not self.submit(pointers, from_anywhere=True):
            raise Refused


_STEPS = PlanCache(Step)


def run(spell: Spell, tensors: list[Tensor], *numbers: int) -> None:
    pointers = list(map(Tensor.data_ptr, tensors))
    _STEPS.get(0, tensors, (spell, *numbers), pointers).start(tensors, pointers)


def peaks(program: Program, x: Strided, out: Strided) -> None:
    at = program.words(x.shape[2], math.ceil(x.shape[2] / out.shape[2]))
    _for_each_vector(program, out, template("Peaks", at, *map(program.activation, (x, out))))


def filter_planes(
    program: Program, weight: Strided, peaks: Strided, out: Strided, exponents: Strided
) -> None:
    _, frames, filters, depth, channels = out.shape
    tiling = _tiling((1, filters, frames), channels)
    inputs = program.activation(weight), program.operand(peaks)
    outputs = program.activation(out), program.scalars(exponents)
    shape = program.tile(tiling), tiling.team, depth
    program.add_task(template("FilterPlanes", *shape, *inputs, *outputs), tiling)


def pixel_planes(program: Program, x: Strided, peaks: Strided, out: Strided, *zeros: int) -> None:
    tensors = program.activation(x), program.operand(peaks), program.activation(out)
    at = program.words(*zeros, *x.shape[:3])
    _for_each_vector(program, out, template("PixelPlanes", at, *tensors))


def from_planes(program: Program, products: Strided, exponents: Strided, out: Strided) -> None:
    tensors = program.activation(products), program.operand(exponents), program.activation(out)
    at = program.words(*out.shape[1:3])
    _for_each_vector(program, products, template("FromPlanes", at, *tensors))


def _for_each_vector(program: Program, like: Strided, body: str) -> None:
    tiling = _tiling(like.shape[-4:-1], like.shape[-1])
    program.add_task(template("EachVector", program.tile(tiling), body), tiling)


def _tiling(rows: tuple[int, ...], channels: int) -> Tiling:
    vector = math.gcd(_VECTOR, channels)
    return tile([Work(rows, channels, vector, math.ceil(channels / vector / _MOST_LANES), 1)])[0]
