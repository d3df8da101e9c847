"""Moves a rotation in front of the all-gathers that feed it.

The new rotation is spelt in plain ops, so that a later phase fuses it with the norm before it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fx_fusion._forms.form import tensors_of
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion, Phase, register
from fx_fusion._fusions.norm_rope.fusion import NormRopeFusion
from fx_fusion._fusions.norm_rope.rotation import rotate
from fx_fusion.patterns.algebra.views import Op, View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.norm_rope.shards import Shards, find_gathered_rotations, late_nodes
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site, why_not_in
from fx_fusion.patterns.sites.widths import width_symbols

_Site = Site[Shards[View]]


@register(Phase.COLLECTIVES, "rotate_shards")
class RotateShardsFusion(Fusion[Shards[View]]):
    is_on_by_default = False  # it changes collectives, so all ranks must run the same program

    def find(self, scan: Scan) -> Iterable[_Site]:
        return () if NormRopeFusion.flag in scan.off else find_gathered_rotations(scan)

    def why_not(self, site: _Site) -> str | None:
        return why_not_in(nodes.dtype(site.replaced[0]))

    def widths(self, site: _Site) -> Iterable[Size]:
        return width_symbols(site)

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        form, anchor = sites[0].form, build.anchor
        gather, *of_tables = (each.node for each in form.gathers)
        tables = [build.current(each.node) for each in tensors_of(form.local.rotation)]
        for node in late_nodes(gather, tables):
            gather.prepend(node)
        build.anchor = gather
        rotated = build.inline(lambda x: rotate(x.x.float(), x.rotation).to(x.x.dtype), form.local)
        shard = build.view(rotated, _undone(form.local.x))
        dense = build.call(aten.clone.default, shard, memory_format=torch.contiguous_format)
        gather.update_arg(0, dense)
        build.anchor = anchor
        build.spare.update(of_tables)
        return [form.keys.node]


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
