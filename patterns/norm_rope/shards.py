"""A rotation whose keys and tables all come from all-gathers.

Before                                              After
    k = rope(gather(k), gather(cos), gather(sin))       k = gather(rope(k, cos, sin))

A norm behind the gather stays there: nothing proves that all ranks hold the same weight.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic

from torch.fx import Node

from fx_fusion._forms.form import Form, T, map_tensors, tensors_of
from fx_fusion._fusions.norm_rope.form import Heads, NormRope
from fx_fusion.patterns.algebra.views import Op, View, is_row_major
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.norm_rope.finder import find_norm_rope
from fx_fusion.patterns.norm_rope.gathered import Gathered, find_gathered, shard_of
from fx_fusion.patterns.sites.draft import Draft
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site, Subject, between


@dataclass(frozen=True)
class Shards(Form, Generic[T], stored=False):
    """`local` rotates this rank's shards. `keys` is what is gathered, and `gathers` the calls."""

    local: Heads[T]
    keys: T
    gathers: tuple[T, ...]  # of the keys, and then of each table


def find_gathered_rotations(scan: Scan) -> Iterator[Site[Shards[View]]]:
    sources = {each.whole: each for each in find_gathered(scan.graph)}
    if len(sources) > 1:
        draft = Draft(scan.graph, opaque=sources)
        for found in map(draft.original, find_norm_rope(Scan(draft.graph))):
            if isinstance(found, Site) and (site := _on_shards(found, sources)):
                yield site


def late_nodes(gather: Node, tables: Sequence[Node]) -> list[Node]:
    """What the local tables need, of the nodes behind the gather of the keys."""
    needed = nodes.ancestors(tables, lambda node: node.all_input_nodes if node > gather else ())
    return sorted(node for node in needed if node >= gather)


def _only_feeds(source: Node, ends: Collection[Node]) -> bool:
    reached = nodes.ancestors([source], lambda node: () if node in ends else nodes.readers(node))
    inner = between(ends, [source])
    return all(
        node in inner and not nodes.is_collective(node) for node in reached if node is not source
    )


def _on_shards(
    site: Site[NormRope[View]], sources: dict[Node, Gathered]
) -> Site[Shards[View]] | None:
    if set(site.leaves) - set(sources):
        return None
    (result,), (output,) = site.form.results, site.outputs
    heads, *others = result.pieces
    if others or heads.norm or not heads.rotation:
        return None
    keys = sources[heads.x.node]
    tables = tuple(sources[table.node] for table in tensors_of(heads.rotation))
    if keys in tables or any(table.group != keys.group for table in tables):
        return None
    if nodes.value(keys.shard).dtype != result.dtype or nodes.numel(keys.shard) == 0:
        return None
    if any(target not in (aten.reshape.default, aten.permute.default) for target, _ in heads.x.ops):
        return None  # more is gathered than is rotated

    shards, dims = {}, set()
    for view in tensors_of(heads):
        if not (found := shard_of(view, sources[view.node])):
            return None
        shards[view], dim = found
        dims.add(dim if view is heads.x else dim + 5 - len(view.shape))  # tables end in [pairs, 2]
    if len(dims) > 1 or dims.pop() > 2:
        return None

    # Collectives keep their order, so the local tables must be ready before the keys leave.
    late = late_nodes(keys.gather, [table.shard for table in tables])
    is_pinned = any(nodes.is_collective(node) or node.is_impure() for node in late)
    if is_pinned or not _only_feeds(keys.wait, [output.node]):
        return None
    local = map_tensors(heads, lambda view, _: shards[view])
    gathers = tuple(View.whole(each.gather) for each in dict.fromkeys((keys, *tables)))
    ops = (*heads.x.ops, *output.ops)
    output = replace(output, ops=ops, keeps_strides=_keeps_strides(keys.whole, ops, output.node))
    subjects = (Subject.of("rotate_shards", output.node),)
    return Site(Shards(local, View.whole(keys.whole), gathers), (output,), subjects)


def _keeps_strides(whole: Node, ops: Sequence[Op], end: Node) -> bool:
    """The result will be a view of the gathered keys, so its axes must be in their order."""
    in_order = all(target is aten.reshape.default for target, _ in ops)
    if [target for target, _ in ops] == [aten.permute.default] * 2:
        (_, (first,)), (_, (second,)) = ops
        in_order = [first[dim] for dim in second] == sorted(first)
    return in_order and is_row_major(whole) and is_row_major(end)
