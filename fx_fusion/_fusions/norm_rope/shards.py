"""Moves a rotation in front of the all-gathers that feed it.

The new rotation is spelt in plain ops, so that a later phase fuses it with the norm before it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._forms.form import map_tensors, tensors_of
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion, Phase, register
from fx_fusion._fusions.norm_rope.form import Rotation
from fx_fusion._fusions.norm_rope.fusion import NormRopeFusion
from fx_fusion.patterns.algebra.views import Op, View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.norm_rope.shards import Shards, find_gathered_rotations, late_nodes
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site
from fx_fusion.patterns.sites.widths import width_symbols

_Site = Site[Shards[View]]


@register(Phase.COLLECTIVES, "rotate_shards")
class RotateShardsFusion(Fusion[Shards[View]]):
    is_on_by_default = False  # it changes collectives, so all ranks must run the same program

    def find(self, scan: Scan) -> Iterable[_Site]:
        return () if NormRopeFusion.flag in scan.off else find_gathered_rotations(scan)

    def widths(self, site: _Site) -> Iterable[Size]:
        return width_symbols(site)

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        form, anchor = sites[0].form, build.anchor
        gather, *of_tables = (each.node for each in form.gathers)
        tables = [build.current(each.node) for each in tensors_of(form.local.rotation)]
        for node in late_nodes(gather, tables):
            gather.prepend(node)
        build.anchor = gather
        local = map_tensors(form.local, lambda view, _: build.tensor(view))
        shard = build.view(_rotated(build, local.x, local.rotation), _undone(form.local.x))
        dense = build.call(aten.clone.default, shard, memory_format=torch.contiguous_format)
        gather.update_arg(0, dense)
        build.anchor = anchor
        build.spare.update(of_tables)
        return [form.keys.node]


def _rotated(build: Builder, x: Node, rotation: Rotation[Node]) -> Node:
    """`Rotation`, as its docstring spells it."""
    *rows, width = nodes.shape(x)
    dtype, pairs = nodes.dtype(x), nodes.shape(rotation.cos)[-2]
    wide = build.call(
        prims.convert_element_type.default, x, torch.promote_types(dtype, torch.float)
    )
    bounds = [(0, 2 * pairs, 2), (1, 2 * pairs, 2)]
    if not rotation.interleaved:
        bounds = [(0, pairs, 1), (pairs, 2 * pairs, 1)]
    a, b = (build.call(aten.slice.Tensor, wide, 3, *each) for each in bounds)

    def term(factor: Node, table: Node, entry: int, sign: int) -> Node:
        column = build.call(aten.select.int, table, -1, entry % nodes.shape(table)[-1])
        value = build.call(aten.mul.Tensor, factor, column)
        return value if sign > 0 else build.call(aten.neg.default, value)

    cos, sin, signs = rotation.cos, rotation.sin, rotation.signs
    parts = [
        build.call(aten.add.Tensor, term(a, cos, 0, signs[0]), term(b, sin, 0, signs[1])),
        build.call(aten.add.Tensor, term(a, sin, 1, signs[2]), term(b, cos, 1, signs[3])),
    ]
    if rotation.interleaved:
        parts = [build.call(aten.unsqueeze.default, part, 4) for part in parts]
    joined = build.call(aten.cat.default, parts, -1)
    joined = build.call(aten.reshape.default, joined, (*rows, 2 * pairs))
    joined = build.call(prims.convert_element_type.default, joined, dtype)
    if 2 * pairs == width:
        return joined
    tail = build.call(aten.slice.Tensor, x, 3, 2 * pairs, width)
    return build.call(aten.cat.default, [joined, tail], -1)


def _undone(view: View) -> list[Op]:
    """The ops that lead from a view, made by reshapes and permutes, back to its node's shape."""
    shape, ops = nodes.shape(view.node), list[Op]()
    for target, (given,) in view.ops:
        if target is aten.permute.default:
            ops.append((target, (tuple(map(given.index, range(len(given)))),)))
            shape = tuple(shape[dim] for dim in given)
        else:
            ops.append((target, (shape,)))
            shape = given
    return ops[::-1]
