"""Moves a rotation in front of the all-gathers that feed it.

Before                                              After
    k = rope(gather(k), gather(cos), gather(sin))       k = gather(rope(k, cos, sin))

The new rotation is spelt in plain ops, so that it is then recognised together with a norm before
it. A norm behind the gather stays there: nothing proves that all ranks hold the same weight.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._compiler import devices
from fx_fusion._compiler.find import Findings, find
from fx_fusion._compiler.gathered import Gathered, find_gathered, shard_of
from fx_fusion._config import Settings
from fx_fusion._forms import Heads, NormRope, Rotation, map_tensors, tensors_of
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.norm_rope import NormRopeFusion
from fx_fusion._inductor import graphs
from fx_fusion.patterns.algebra.views import Op, View, is_row_major
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.graph.readers import rigid_nodes
from fx_fusion.patterns.sites.draft import Draft
from fx_fusion.patterns.sites.site import Declined, Output, Site, between

_FUSION = NormRopeFusion()


@dataclass(frozen=True)
class _Move:
    """`local` is the site on this rank's shards. `x` is its input as a view of `keys.whole`."""

    keys: Gathered
    tables: tuple[Gathered, ...]
    local: Heads[View]
    x: View
    output: Output


def rotate_shards(graph: Graph, settings: Settings) -> None:
    is_wanted = settings.rotate_shards and _FUSION.flag not in settings.off
    if not is_wanted or graphs.config.emulate_precision_casts:
        return
    sources = {
        each.whole: each
        for each in find_gathered(graph)
        if not devices.why_unable(_device(each.whole), settings)
    }
    if len(sources) < 2:
        return
    rigid = rigid_nodes(graph)

    def move_of(site: Site[Any] | Declined) -> _Move | None:
        move = _move(site, sources) if isinstance(site, Site) else None
        return move if move and _can_be_made(graph, move, rigid) else None

    def movable(draft: Draft, found: Findings) -> Findings:
        return [(fusion, site) for fusion, site in found if move_of(draft.original(site))]

    found = find(graph, [_FUSION], (), movable, opaque=sources)
    moves = [move for _, site in found if (move := move_of(site))]
    ends = [move.output.node for move in moves]
    tables = dict.fromkeys(table for move in moves for table in move.tables)
    dropped = [table for table in tables if _only_feeds(table.wait, ends)]
    for move in reversed(moves):  # the result of one may be the shard of the next
        _rotate_first(graph, move)
    if moves:
        _drop(graph, dropped)


def _move(site: Site[NormRope[View]], sources: dict[Node, Gathered]) -> _Move | None:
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
    return _Move(keys, tables, map_tensors(heads, lambda view, _: shards[view]), heads.x, output)


def _can_be_made(graph: Graph, move: _Move, rigid: set[Node]) -> bool:
    """Collectives keep their order, so the local tables must be ready before the keys leave."""
    end = move.output.node
    if any(nodes.writes(node) for node in graph.nodes if node < end):
        return False
    if end in rigid and not _keeps_strides(move):
        return False
    is_pinned = any(nodes.is_collective(node) or node.is_impure() for node in _late(move))
    return not is_pinned and _only_feeds(move.keys.wait, [end])


def _keeps_strides(move: _Move) -> bool:
    """The result will be a view of the gathered keys, so its axes must be in their order."""
    whole, end = move.keys.whole, move.output.node
    ops = (*move.x.ops, *move.output.ops)
    in_order = all(target is aten.reshape.default for target, _ in ops)
    is_undone = nodes.shape(whole) == nodes.shape(end) and _is_inverse(move.x.ops, move.output.ops)
    return (in_order or is_undone) and is_row_major(whole) and is_row_major(end)


def _is_inverse(there: Sequence[Op], back: Sequence[Op]) -> bool:
    if [target for target, _ in (*there, *back)] != [aten.permute.default] * 2 or not there:
        return False
    ((_, (first,)), (_, (second,))) = *there, *back
    return [first[dim] for dim in second] == sorted(first)


def _late(move: _Move) -> list[Node]:
    """What the local tables need, of the nodes behind the gather of the keys."""
    gather, shards = move.keys.gather, [table.shard for table in move.tables]
    needed = nodes.ancestors(shards, lambda node: node.all_input_nodes if node > gather else ())
    return sorted(node for node in needed if node >= gather)


def _only_feeds(source: Node, ends: Collection[Node]) -> bool:
    reached = nodes.ancestors([source], lambda node: () if node in ends else nodes.readers(node))
    inner = between(ends, [source])
    return all(
        node in inner and not nodes.is_collective(node) for node in reached if node is not source
    )


def _rotate_first(graph: Graph, move: _Move) -> None:
    build, keys, end = Builder(graph), move.keys, move.output.node
    for node in _late(move):
        keys.gather.prepend(node)
    build.anchor, build.origin = keys.gather, end
    local = map_tensors(move.local, lambda view, _: build.view(view.node, view.ops))
    rotated = _rotated(build, local.x, local.rotation)
    shard = build.view(rotated, _undone(move.local.x))
    dense = build.call(aten.clone.default, shard, memory_format=torch.contiguous_format)
    keys.gather.update_arg(0, dense)

    build.anchor = end
    build.replace(end, build.view(keys.whole, (*move.x.ops, *move.output.ops)))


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


def _drop(graph: Graph, gathers: list[Gathered]) -> None:
    """Dead code elimination spares a collective, and whatever is still asked for its size."""
    doomed = set(nodes.ancestors([each.gather for each in gathers], nodes.readers))
    queries = {user for node in doomed for user in node.users} - doomed
    for query in sorted(queries):
        if query.users:
            Builder(graph).answer(query)
        graph.erase_node(query)
    for node in sorted(doomed, reverse=True):
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _device(node: Node) -> torch.device:
    return nodes.value(node).device
