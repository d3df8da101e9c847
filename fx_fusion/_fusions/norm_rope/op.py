"""`fx_fusion::norm_rope`: QK norm and RoPE of any number of tensors, in one launch."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fx_fusion._ends import sinks
from fx_fusion._forms.form import ACTIVATION_DTYPES, Role, tensors_of
from fx_fusion._fusions.norm_rope.form import Heads, NormRope, Rotation
from fx_fusion._fusions.norm_rope.rotation import rotate, rotation_type
from fx_fusion._library import checks, reference
from fx_fusion._library.checks import require
from fx_fusion._library.family import Family, Result
from fx_fusion._runtime.program import Program, template
from fx_fusion._runtime.strided import Strided
from fx_fusion._runtime.tiling import WARP, Work, tile, widest_vector

_LOADS = 4  # the 16-byte loads of x that a thread keeps in flight
_SHORT_ROW = 4096  # at two loads a thread, a longer one would take too large a block
_LEAN_THREADS = 1024  # on one SM, which leaves each 64 registers


class NormRopeFamily(Family[NormRope[Strided]]):
    name = "norm_rope"
    form_type = NormRope
    join_dim = 1
    twin_returns = False

    def check(self, form: NormRope[Strided]) -> None:
        for result in form.results:
            require(result.pieces, "pieces", "at least one", "none")
            first = result.pieces[0].x
            for piece in result.pieces:
                check_piece(piece)
                x = piece.x
                same = all(x.shape[dim] == first.shape[dim] for dim in (0, 2, 3))
                require(same, x.name, f"the batch and heads of {list(first.shape)}", list(x.shape))
            checks.check_dtype("dtype", result.dtype, ACTIVATION_DTYPES)

    def results(self, form: NormRope[Strided]) -> list[tuple[Result, list[Strided]]]:
        results = []
        for result in form.results:
            sources = [piece.x for piece in result.pieces]
            batch, _, heads, width = sources[0].shape
            shape = (batch, sum(x.shape[1] for x in sources), heads, width)
            order = (0, 2, 1, 3) if result.heads_first else ()
            results.append((Result.dense(shape, result.dtype, order), sources))
        return results

    def reference(self, form: NormRope[Tensor]) -> list[list[Tensor]]:
        return [[_reference(piece) for piece in result.pieces] for result in form.results]

    def add_tasks(
        self, program: Program, form: NormRope[Strided], outputs: list[list[Strided]]
    ) -> None:
        pieces = [piece for result in form.results for piece in result.pieces]
        targets = [output for parts in outputs for output in parts]
        pairs = zip(pieces, targets, strict=True)
        tilings = tile([_work(piece, in_place=output is piece.x) for piece, output in pairs])
        for piece, output, tiling in zip(pieces, targets, tilings, strict=True):
            shape = program.tile(tiling)
            ends = program.activation(piece.x, piece.source), sinks.plain(program, output)
            steps = program.norm(piece.norm, tiling), rotation_type(program, piece.rotation, shape)
            task = template("NormRope", shape, *ends, *steps, piece.rotate_first)
            program.add_task(task, tiling)


def check_piece(piece: Heads[Strided]) -> None:
    x, rotation = piece.x, piece.rotation
    checks.check_input(x, piece.source, x.shape)
    require(len(x.shape) == 4, x.name, "[batch, tokens, heads, channels]", list(x.shape))
    *rows, width = x.shape
    checks.check_width(x.name, width * (rows[2] if piece.norm and piece.norm.across_heads else 1))
    checks.check_norm(piece.norm, x.shape)
    if rotation is None:
        return
    require(width % 2 == 0, x.name, "an even head size for RoPE", width)
    signs = rotation.signs
    require(len(signs) == 4 and set(signs) <= {1, -1}, "signs", "four of 1 or -1", signs)
    for table in (rotation.cos, rotation.sin):
        require(len(table.shape) >= 2, table.name, "[..., pairs, 1 or 2]", list(table.shape))
        pairs = rotation.cos.shape[-2]
        fits = table.shape[-2] == pairs and 0 < 2 * pairs <= width
        require(fits, table.name, f"the pairs of cos, at most {width // 2}", table.shape[-2])
        checks.check_operand(table, (*rows, pairs, 2))


def _reference(piece: Heads[Tensor]) -> Tensor:
    x = reference.read(piece.x, piece.source)
    if piece.rotate_first:
        return reference.normalise(rotate(x, piece.rotation), piece.norm)
    return rotate(reference.normalise(x, piece.norm), piece.rotation)


def vector_for(x: Strided, rotation: Rotation[Strided] | None) -> int:
    pairs, width = rotation.cos.shape[-2] if rotation else 0, x.shape[-1]
    lengths = (pairs, width // 2) if _half(rotation) else (2 * pairs, width)
    return widest_vector(x.dtype.itemsize, *lengths)


def has_head_tables(rotation: Rotation[Strided] | None) -> bool:
    return bool(rotation and rotation.cos.broadcast_strides(5)[2])


def work_on_heads(
    shape: Sequence[int], rotation: Rotation[Strided] | None, across: bool, vector: int, loads: int
) -> Work:
    """Gives a thread `loads` vectors: first of one head, and then of more heads."""
    *sizes, width = shape
    span = 2 if _half(rotation) else 1
    chunks = min(loads, span * -(-width // (vector * span * WARP)))
    items = _items(sizes[2], most=max(1, loads // chunks))
    half = _half(rotation)
    return Work(tuple(sizes), width, vector, chunks, items, half, across, items_are_heads=True)


def _half(rotation: Rotation[Strided] | None) -> int:
    return rotation.cos.shape[-2] if rotation and not rotation.interleaved else 0


def _work(piece: Heads[Strided], in_place: bool) -> Work:
    """See "Launch shapes" in docs/kernels.md for the reasons behind these choices."""
    x, rotation = piece.x, piece.rotation
    *_, heads, width = x.shape
    across = piece.norm is not None and piece.norm.across_heads
    vector, loads = vector_for(x, rotation), _LOADS
    # A block that waits at a barrier needs many others beside it, which takes few registers.
    is_lean = across and not has_head_tables(rotation) and _is_plain(piece)
    if has_head_tables(rotation):
        loads //= 2  # the tables take the other half of the registers
    elif rotation is None and WARP * vector < width * (heads if across else 1) <= _SHORT_ROW:
        loads //= 2  # there is no table for more loads to share
    elif is_lean and _half(rotation) and vector == 8:
        vector, loads = 4, 2 * loads  # the same bytes, from half as many columns of the tables
    work = work_on_heads(x.shape, rotation, across, vector, loads)
    return replace(work, streams=in_place and not across, resident=_LEAN_THREADS if is_lean else 0)


def _is_plain(piece: Heads[Strided]) -> bool:
    """Whether the piece is known to fit the registers of `_LEAN_THREADS` without a spill."""
    norm, tensors, tables = piece.norm, [*tensors_of(piece)], [*tensors_of(piece, Role.TABLE)]
    is_narrow = all(each.dtype.itemsize <= (4 if each in tables else 2) for each in tensors)
    is_few = len(tensors) <= 4 and piece.source is None
    return is_narrow and is_few and norm is not None and norm.kind == "rms"


def _items(heads: int, most: int) -> int:
    """The heads for one thread: the number that leaves the fewest idle, and not too few."""
    choices = range(most, (most - 1) // 2, -1)
    return min(choices, key=lambda items: -heads % items) if heads > most else max(heads, 1)


functional, in_place = NormRopeFamily().define()
