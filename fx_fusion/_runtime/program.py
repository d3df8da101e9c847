"""Spells a form as a C++ type, and gathers the words that the type will read at run time."""

import struct
from dataclasses import dataclass, replace

import torch

from fx_fusion._forms.common import Choice, Coefficient, Norm, Source
from fx_fusion._runtime.strided import Strided, alignment_of
from fx_fusion._runtime.tiling import Tiling

ABSENT = "Absent"
TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.int32: "i32",
    torch.bool: "boolean",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e8m0fnu: "e8m0",
    torch.int8: "i8",
    torch.uint8: "u8",
}
_BLOCKS_IN_A_ROUND = 256  # a few megabytes, which any L2 holds
_MOST_UNITS = 2**31 - 2**24  # leaves the padding of the last round within the grid's limit

_SOURCE = """\
#include "bodies/{family}.cuh"
#include "core/grid.cuh"
#include "ends/sink.cuh"
#include "ends/source.cuh"
using namespace fx_fusion;

{aliases}

extern "C" __global__ void __launch_bounds__({bounds})
{name}(const Arguments<{count}> arguments) {{
  {call}(arguments.words);
}}
"""


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The first `pointers` words are left for the tensors' addresses."""

    name: str
    source: str
    blocks: int
    threads: int
    pointers: int
    words: tuple[int, ...]


def template(name: str, *arguments: str | int | bool) -> str:
    spelled = (str(each).lower() if isinstance(each, bool) else str(each) for each in arguments)
    return f"{name}<{', '.join(spelled)}>"


def divisor(number: int) -> tuple[int, int, int]:
    """The words of `Division` in `csrc/core/operand.cuh`."""
    number = max(number, 1)
    shift = (number - 1).bit_length()
    return number, (((1 << shift) - number) << 32) // number + 1, shift


def bits_of(value: float) -> int:
    """As a float32, which is infinite beyond its range."""
    rounded = torch.tensor(value, dtype=torch.float64, device="cpu").float().item()
    return struct.unpack("I", struct.pack("f", rounded))[0]


def _launch_bounds(tilings: list[Tiling]) -> str:
    threads = tilings[0].threads
    asked = [tiling.work.resident for tiling in tilings if tiling.work.resident is not None]
    return f"{threads}, blocks_for({min(asked)}, {threads})" if asked else str(threads)


class Program:
    """Each method returns the C++ type of one part of a task; see `csrc/core/operand.cuh`."""

    def __init__(self, family: str, pointers: int) -> None:
        self._family = family
        self._pointers = pointers
        self._words = [0] * pointers
        self._aliases: list[str] = []
        self._tasks: list[tuple[str, Tiling]] = []
        self._block_loops = False

    def words(self, *words: int) -> int:
        """Appends them, and gives the place of the first."""
        self._words += words
        return len(self._words) - len(words)

    def tile(self, tiling: Tiling) -> str:
        work = tiling.work
        first, *others = work.sizes
        at = self.words(*others, *divisor(first), *divisor(tiling.groups))
        shape = (work.width, work.vector, tiling.lanes, tiling.chunks, tiling.items, work.half)
        traits = tiling.is_even, "Role::streamed" if work.streams else "Role::activation"
        return self._alias("Tile", template("Tile", at, tiling.threads, *shape, *traits))

    def run(self, tiling: Tiling, tokens: int, runs: int, length: int) -> str:
        """Precedes the operands that are read in its loop."""
        self._block_loops = length > 1 and tiling.lanes == tiling.threads
        return template("Run", self.words(tokens, runs, length), length > 1)

    def scalar(self, value: float | None) -> str:
        if value is None:
            return ABSENT
        return template("Scalar", self.words(bits_of(value)))

    def operand(self, tensor: Strided | None, *, varies: bool | None = None) -> str:
        if tensor is None:
            return ABSENT
        *rows, step = tensor.broadcast_strides(4)
        offset = tensor.offset * tensor.dtype.itemsize
        at = self.words(offset, *rows[-3:], step, *rows[:-3])
        dense = step == tensor.dtype.itemsize
        alignment = alignment_of([tensor.alignment, offset, *rows])
        varies = rows[-1] != 0 if varies is None else varies
        layout = (len(tensor.shape), alignment, dense, varies, self._block_loops)
        return template("Operand", TYPES[tensor.dtype], tensor.slot, at, *layout)

    def scalars(self, tensor: Strided, *, varies: bool | None = None) -> str:
        """An operand that is reached one element at a time. Its alignment may follow the tokens."""
        return self.operand(replace(tensor, alignment=tensor.dtype.itemsize), varies=varies)

    def activation(self, tensor: Strided | None, source: Source[Strided] | None = None) -> str:
        """An operand taken to vary by item, so that one token needs no kernel of its own."""
        operand = self.operand(tensor, varies=True)
        if source is None:
            return operand
        if tensor and (blend := source.blend):
            logs = (
                self.coefficient(Coefficient((log,)), tensor.shape[-1] // (1, *log.shape)[-1])
                for log in (blend.own_log, blend.other_log)
            )
            operand = template("Blended", operand, self.activation(blend.other), *logs)
        return template("Source", operand, *map(self.coefficient, (source.bias, *source.scales)))

    def coefficient(self, coefficient: Coefficient[Strided] | None, group: int = 1) -> str:
        """With a `group`, each of its columns serves that many of the tile's."""
        if coefficient is None:
            return ABSENT
        terms = [self._term(term, group) for term in coefficient.terms]
        constant = self.scalar(coefficient.constant or None)
        return template("Coefficient", constant, coefficient.tanh, *terms)

    def norm(self, norm: Norm[Strided] | None, tiling: Tiling) -> str:
        if norm is None:
            return ABSENT
        work = tiling.work
        count = work.width * (work.sizes[-1] if work.across else 1)
        # Passing eps at a word of its own also makes each Norm a type with its own scratch memory.
        eps = self.operand(norm.eps) if isinstance(norm.eps, Strided) else self.scalar(norm.eps)
        gain = self.scalar(None if norm.gain == 1 else norm.gain)
        affine = self.coefficient(norm.weight), self.coefficient(norm.bias)
        shape = (tiling.team, count, work.across)
        return template("Norm", f"NormKind::{norm.kind}", *shape, eps, gain, *affine)

    def add_task(self, task: str, tiling: Tiling) -> None:
        self._tasks.append((self._alias("Task", task), tiling))

    def finish(self) -> Launch:
        tilings = [tiling for _, tiling in self._tasks]
        if (units := sum(tiling.units for tiling in tilings)) > _MOST_UNITS:
            raise ValueError(f"fx_fusion: expected at most {_MOST_UNITS} rows a call, got {units}")
        counts = [tiling.blocks for tiling in tilings]
        rounds = max(1, sum(counts) // _BLOCKS_IN_A_ROUND) if len(counts) > 1 else 1
        shares = [-(-count // rounds) for count in counts]
        rounds = max(
            (-(-n // share) for n, share in zip(counts, shares, strict=True) if n), default=0
        )
        at = self.words(*divisor(sum(shares)))
        for share, count in zip(shares, counts, strict=True):
            self.words(share, count)
        name, threads = f"fx_fusion_{self._family}", tilings[0].threads
        source = _SOURCE.format(
            family=self._family,
            aliases="\n".join(self._aliases),
            bounds=_launch_bounds(tilings),
            name=name,
            count=len(self._words),
            call=template("run_tasks", at, *(task for task, _ in self._tasks)),
        )
        blocks = rounds * sum(shares)
        return Launch(name, source, blocks, threads, self._pointers, tuple(self._words))

    def _term(self, term: Strided | Choice[Strided], group: int) -> str:
        if isinstance(term, Choice):
            return template("Choice", *map(self.operand, (term.mask, term.chosen, term.otherwise)))
        if not term.varies_by_column:
            return template("PerRow", self.scalars(term))
        return template("PerGroup", group, self.scalars(term)) if group > 1 else self.operand(term)

    def _alias(self, stem: str, spelled: str) -> str:
        name = f"{stem}{len(self._tasks)}"
        self._aliases.append(f"using {name} = {spelled};")
        return name
