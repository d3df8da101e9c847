"""A `Rotation` in plain PyTorch, and as the type of `csrc/bodies/rotation.cuh`."""

from dataclasses import replace

import torch
from torch import Tensor

from fx_fusion._fusions.norm_rope.form import Rotation
from fx_fusion._runtime.program import ABSENT, Program, template
from fx_fusion._runtime.strided import Strided


def rotate(x: Tensor, rotation: Rotation[Tensor] | None) -> Tensor:
    if rotation is None:
        return x
    cos, sin, signs = rotation.cos.float(), rotation.sin.float(), rotation.signs
    pairs = cos.shape[-2]
    first = slice(0, 2 * pairs, 2) if rotation.interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if rotation.interleaved else slice(pairs, 2 * pairs)
    a, b = x[..., first], x[..., second]
    products = cos[..., 0] * a, sin[..., 0] * b, sin[..., -1] * a, cos[..., -1] * b
    terms = [each if sign > 0 else -each for sign, each in zip(signs, products, strict=True)]
    halves = terms[0] + terms[1], terms[2] + terms[3]
    rotated = torch.stack(halves, -1).flatten(-2) if rotation.interleaved else torch.cat(halves, -1)
    return rotated if 2 * pairs == x.shape[-1] else torch.cat([rotated, x[..., 2 * pairs :]], -1)


def rotation_type(program: Program, rotation: Rotation[Strided] | None, tile: str) -> str:
    if rotation is None:
        return ABSENT
    tables = (_table_type(program, each) for each in (rotation.cos, rotation.sin))
    return template("Rotation", tile, rotation.cos.shape[-2], *tables, *rotation.signs)


def _table_type(program: Program, table: Strided) -> str:
    *_, pair_step, entry_step = table.broadcast_strides(2)
    first = table.select_last(0)
    if entry_step == 0:
        return template("SharedEntries", program.operand(first))
    if (pair_step, entry_step) == (2 * table.dtype.itemsize, table.dtype.itemsize):
        shape, strides = (*first.shape[:-1], 2 * first.shape[-1]), (*first.strides[:-1], 1)
        flat = replace(first, shape=shape, strides=strides)
        return template("AdjacentEntries", program.operand(flat))
    return template("SeparateEntries", *map(program.operand, (first, table.select_last(1))))
