"""Fits the axes of a norm+RoPE site to the op's `[batch, tokens, heads, channels]`."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fx_fusion._forms.form import Field, Role, map_tensors, tensors_of
from fx_fusion._fusions.norm_rope.form import Heads
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.pieces import Pieces
from fx_fusion.patterns.algebra.unproved import Limit
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.norm_rope.attention import WIDEST_HEAD, only_feeds_attention
from fx_fusion.patterns.norm_rope.heads import Piece
from fx_fusion.patterns.norm_rope.rotations import ENTRY, Table


def batch_tokens_heads(axes: Sequence[Axis], described: Pieces[Piece]) -> list[str]:
    """Names the op's three leading dimensions, with "" for one that is not there.

    A norm across heads and a concatenation each fix one. Any other choice gives the same values,
    but the kernel is fastest where the heads lie close together and share their table.
    """
    *rows, channel = axes
    if len(rows) > 3:
        rows = [axis for axis in rows if axis.size != 1 or axis.name == described.along]
    free = [axis for axis in rows if axis.name != described.along]
    pieces = [piece for _, piece in described.pieces]
    across = {a.name for piece in pieces if piece.norm for a in piece.norm[1].reduced - {channel}}
    if len(rows) > 3 or len(across) > 1 or described.along in across:
        raise Limit("it has more than batch, tokens and heads in front of its channels")
    tables = [each for piece in pieces for each in tensors_of(piece.form.rotation)]
    in_tables = {axis.name for table in tables for axis in table.element.index.axes}

    def unfitness(axis: Axis) -> tuple[bool, bool, float]:
        step = views.memory_step(pieces[0].form.x, axis)
        varies = axis.name in in_tables or not isinstance(axis.size, int)
        return varies, axis.size == 1, step if isinstance(step, int) else float("inf")

    heads = next(iter(across), "")
    if not heads and len(rows) == 3:
        heads = min((axis for axis in free if axis != rows[0]), key=unfitness).name
    elif not heads and len(rows) == 2 and channel.size <= WIDEST_HEAD:
        best = min(free, key=unfitness)
        heads = "" if unfitness(best)[0] else best.name
    others = [axis.name for axis in free if axis.name != heads]
    return ["", "", *others, *([described.along] if described.along else []), heads][-3:]


def as_views(form: Heads[Any], rows: list[Axis], channel: Axis) -> Heads[View]:
    def convert(each: Element | Table, field: Field) -> View:
        if isinstance(each, Element):
            return views.view(each, [*rows, channel], rank=4 if field.role is Role.INPUT else 0)
        table = views.view(each.element, [*rows, each.pair, ENTRY], rank=2)
        ops, shape = table.ops, (*table.shape[:-2], each.pair.size, table.shape[-1])
        if shape != table.shape:
            ops += ((aten.expand.default, (shape,)),)
        if each.reversed:
            ops += ((aten.flip.default, ((-1,),)),)
        return View(table.node, ops, shape)

    return map_tensors(form, convert)


def is_heads_first(end: Node, axes: Sequence[Axis], order: list[str], is_rigid: bool) -> bool:
    """Attention takes any strides, and is followed by no copy if the tokens come first."""
    by_name, everything = {axis.name: axis for axis in axes}, Element(end, Index.over(axes))
    if not all(order[1:]) or (only_feeds_attention(end) and not is_rigid):
        return False
    tokens, heads = (views.memory_step(everything, by_name[name]) for name in order[1:])
    return tokens == axes[-1].size and heads not in (None, 0)
