"""`fx_fusion::conv_window`: all that lies between one convolution and the next, in one launch."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_fusion._ends.functions import FUNCTIONS
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._fusions.window import pixels
from fx_fusion._fusions.window.form import Border, Frames, Pixels, Window
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import Program, divisor, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import Tiling, Work, tile, widest_vector

_CHUNKS = (4, 3, 2)  # the vectors that a thread may hold of a pixel, the best first. Five spill
# Fewer threads on a pixel would write parts of sectors, and more would read them.
_TRANSPOSING = {"lanes": 4, "chunks": 2}
MOST_BORDER = 1024


class WindowFamily(Family[Window[Strided]]):
    name = "conv_window"
    form_type = Window
    join_dim = 1
    twin_returns = False

    def check(self, form: Window[Strided]) -> None:
        first = form.pieces[0].pixels.x
        checks.check_dtype("dtype", form.dtype, ACTIVATION_DTYPES)
        require(len(form.borders) == 3, "borders", "one for each of 3 dimensions", form.borders)
        require(0 <= form.zeros <= checks.MOST_CHANNELS, "zeros", "a count of channels", form.zeros)
        time = form.borders[0]
        is_one_clip = len(form.pieces) == 1 or time.kind != "reflect"
        require(is_one_clip, "borders", "no reflection across pieces", time)
        for piece, borders in _bordered(form):
            x = piece.pixels.x
            pixels.check(piece.pixels)
            same = (x.shape[0], *x.shape[2:]) == (first.shape[0], *first.shape[2:])
            require(same, x.name, f"{list(first.shape)} but for the frames", list(x.shape))
            is_across = piece.norm and piece.norm.across_heads
            require(not is_across, "norm", "one over the channels", piece.norm)
            checks.check_norm(piece.norm, x.shape)
            pixels.check_chain(piece.chain, x.shape)
            for border, size in zip(borders, x.shape[1:4], strict=True):
                _check_border(border, size)

    def results(self, form: Window[Strided]) -> list[tuple[Result, list[Strided]]]:
        images, _, *area, channels = form.pieces[0].pixels.x.shape
        sizes = (sum(piece.pixels.x.shape[1] for piece in form.pieces), *area)
        shape = (images, *map(_padded, sizes, form.borders), channels + form.zeros)
        kept = [result for piece in form.pieces for result in pixels.kept(piece.pixels)]
        return [(Result.dense(shape, form.dtype), []), *kept]

    def reference(self, form: Window[Tensor]) -> list[list[Tensor]]:
        parts, kept = [], []
        for piece in form.pieces:
            x = pixels.read(piece.pixels)
            kept += [[x]] if piece.pixels.kept else []
            x = pixels.through(piece.chain, reference.normalise(x, piece.norm))
            parts.append(FUNCTIONS[piece.function].value(x, torch))
        window = torch.cat(parts, 1)
        for dim, border in enumerate(form.borders, 1):
            window = _with_border(window, dim, border, form.fill)
        return [[F.pad(window, (0, form.zeros))], *kept]

    def add_tasks(
        self, program: Program, form: Window[Strided], outputs: list[list[Strided]]
    ) -> None:
        (window,), *others = outputs
        kept, start = iter(others), 0
        for (piece, borders), tiling in zip(_bordered(form), _tilings(form), strict=True):
            x = piece.pixels.x
            frames = _padded(x.shape[1], borders[0])
            out = program.activation(window.narrow(1, start, frames))
            start += frames
            edges = [
                template("Border", f"BorderKind::{b.kind}", b.before, b.after, program.words(size))
                for b, size in zip(borders, x.shape[1:4], strict=True)
            ]
            at, fill = program.words(*divisor(frames)), program.scalar(form.fill)
            pixel = template("Pixel", at, *edges, fill, out, window.shape[-1])
            parts = program.tile(tiling), pixel, pixels.source_type(program, piece.pixels)
            if _is_transposed(piece):
                task = template("Transposed", *parts)
            else:
                stored = program.activation(next(kept)[0] if piece.pixels.kept else None)
                body = program.norm(piece.norm, tiling), pixels.chain_type(program, piece.chain)
                task = template("Computed", *parts, stored, *body, FUNCTIONS[piece.function].in_cpp)
            program.add_task(task, tiling)


def _bordered(form: Window[Strided]) -> Iterator[tuple[Frames[Strided], tuple[Border, ...]]]:
    """Each piece with its own borders. In time, only the first and the last have one."""
    time, *area = form.borders
    for at, piece in enumerate(form.pieces):
        before, after = time.before * (at == 0), time.after * (at == len(form.pieces) - 1)
        yield piece, (Border(before, after, time.kind), *area)


def _check_border(border: Border, size: int) -> None:
    least, most = sorted((border.before, border.after))
    require(least >= 0 and most <= MOST_BORDER, "borders", f"0 to {MOST_BORDER} pixels", border)
    needed = most + 1 if border.kind == "reflect" else 1
    require(most == 0 or size >= needed, "borders", f"a size of {needed} or more within", size)


def _padded(size: int, border: Border) -> int:
    return size + border.before + border.after


def _with_border(x: Tensor, dim: int, border: Border, fill: float) -> Tensor:
    if border.kind == "constant":
        return F.pad(x, (0, 0) * (4 - dim) + (border.before, border.after), value=fill)
    at = torch.arange(-border.before, x.shape[dim] + border.after, device=x.device)
    nearest = at.clamp(0, x.shape[dim] - 1)
    return x.index_select(dim, 2 * nearest - at if border.kind == "reflect" else nearest)


def _is_transposed(piece: Frames[Strided]) -> bool:
    x = piece.pixels.x
    return piece == Frames(Pixels(x)) and not pixels.has_rows(x)


def _tilings(form: Window[Strided]) -> list[Tiling]:
    tilings = tile([_work(piece, borders, form.zeros) for piece, borders in _bordered(form)])
    return [
        replace(tiling, **_TRANSPOSING) if _is_transposed(piece) else tiling  # type: ignore[arg-type]
        for piece, tiling in zip(form.pieces, tilings, strict=True)
    ]


def _work(piece: Frames[Strided], borders: tuple[Border, ...], zeros: int) -> Work:
    x = piece.pixels.x
    (frames, height, width), channels = map(_padded, x.shape[1:4], borders), x.shape[-1]
    vector = widest_vector(x.dtype.itemsize, math.gcd(channels, zeros))
    choices = [Work((height, x.shape[0] * frames, width), channels, vector, n, 1) for n in _CHUNKS]
    return min(choices, key=lambda work: tile([work])[0].idle_slots)


conv_window = WindowFamily().define_op(in_place=False)
