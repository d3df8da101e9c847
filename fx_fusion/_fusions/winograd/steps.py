"""The kernels of `csrc/bodies/winograd.cuh`. Each writes to its last tensors, which it is given."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fx_fusion._library.plan_cache import PlanCache
from fx_fusion._library.submitter import Submitter
from fx_fusion._runtime.program import Launch, Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import MOST_THREADS, WARP, Tiling, Work

Spell = Callable[..., None]  # takes a program, the layouts of the tensors, and any options

VECTOR = 4  # channels of a thread, which holds them for a whole patch
MOST_CHANNELS = VECTOR * MOST_THREADS  # of the input, as one block finds the scales of a patch
_FILTERS_IN_A_BLOCK = 4  # for their peaks
_LANES_ON_PRODUCTS = 256  # more would leave each too few registers
_RESIDENT_ON_PRODUCTS = 384  # threads, the most that do not spill


class Refused(Exception):
    """NVRTC or the driver did not take a kernel, and the user has been told."""


class Step(Submitter):
    name = "winograd"

    def __init__(self, _: int, tensors: Sequence[Tensor], call: Any, pointers: list[int]) -> None:
        (self._spell, *self._options), self.device = call, tensors[0].device
        pairs = enumerate(zip(tensors, pointers, strict=True))
        self._layouts = [Strided.of(x, slot, "", pointer) for slot, (x, pointer) in pairs]

    def launch(self) -> Launch:
        program = Program(self.name, len(self._layouts))
        self._spell(program, *self._layouts, *self._options)
        return program.finish()

    def start(self, tensors: list[Tensor], pointers: list[int]) -> None:
        if not self.submit(pointers, from_anywhere=True):
            raise Refused


_STEPS = PlanCache(Step)


def run(spell: Spell, tensors: list[Tensor], *options: str | int) -> None:
    pointers = list(map(Tensor.data_ptr, tensors))
    _STEPS.get(0, tensors, (spell, *options), pointers).start(tensors, pointers)


def find_peaks(program: Program, weight: Strided, peaks: Strided, rule: str) -> None:
    tiling = _tiling((1, 1, weight.shape[0], weight.shape[-1]), items=_FILTERS_IN_A_BLOCK)
    tensors = program.activation(weight), program.operand(peaks)
    program.add_task(template("FindPeaks", program.tile(tiling), rule, *tensors), tiling)


def filter_planes(
    program: Program,
    weight: Strided,
    peaks: Strided,
    out: Strided,
    exponents: Strided,
    floors: Strided,
    rule: str,
) -> None:
    tiling = _tiling(out.shape[1:])
    inputs = program.activation(weight), program.operand(peaks)
    outputs = program.activation(out), *map(program.scalars, (exponents, floors))
    task = template("FilterPlanes", program.tile(tiling), rule, *inputs, *outputs)
    program.add_task(task, tiling)


def pixel_planes(
    program: Program,
    x: Strided,
    peaks: Strided,
    out: Strided,
    scales: Strided,
    rule: str,
    *zeros: int,
) -> None:
    tiling = _tiling(out.shape[1:])
    at = program.words(*zeros, *x.shape[:3])
    tensors = program.activation(x), program.operand(peaks), *map(program.activation, (out, scales))
    program.add_task(template("PixelPlanes", program.tile(tiling), rule, at, *tensors), tiling)


def from_planes(
    program: Program,
    x: Strided,
    weight: Strided,
    floors: Strided,
    planes: Strided,
    scales: Strided,
    exponents: Strided,
    out: Strided,
    rule: str,
    *zeros: int,
) -> None:
    """Only the rescue reads the first three."""
    chunks = math.ceil(out.shape[-1] / VECTOR / _LANES_ON_PRODUCTS)
    tiling = _tiling(planes.shape[1:], chunks=chunks, resident=_RESIDENT_ON_PRODUCTS)
    at = program.words(*out.shape[:3], *zeros, *x.shape[:3])
    sources = *map(program.activation, (x, weight)), program.operand(floors)
    shared = program.activation(scales), program.operand(exponents), program.activation(out)
    rescue = template("Rescue", rule, VECTOR, x.shape[-1], at, *sources, *shared)
    tensors = program.activation(planes), *shared
    task = template("FromPlanes", program.tile(tiling), rule, at, *tensors, rescue)
    program.add_task(task, tiling)


def _tiling(
    shape: Sequence[int], *, chunks: int = 1, items: int = 1, resident: int | None = None
) -> Tiling:
    """A block takes whole rows, however short they are."""
    *rows, channels = shape
    lanes = WARP * math.ceil(channels / (VECTOR * chunks * WARP))
    work = Work(tuple(rows), channels, VECTOR, chunks, items, resident=resident)
    return Tiling(work, lanes, lanes, chunks, items, math.ceil(rows[-1] / items))
