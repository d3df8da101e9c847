"""Tensors that an all-gather has joined, and the part of each that this rank gave."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index, flatten, frame
from fx_fusion.patterns.algebra.trails import follow
from fx_fusion.patterns.algebra.views import Op, View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, product, quotient, times


@dataclass(frozen=True)
class Gathered:
    """`whole` is each rank's `shard`, concatenated along `dim`."""

    gather: Node
    wait: Node
    whole: Node
    dim: int

    @property
    def shard(self) -> Node:
        return argument(self.gather, "input")

    @property
    def ranks(self) -> int:
        return argument(self.gather, "group_size")

    @property
    def group(self) -> Any:
        return argument(self.gather, "group_name")


def find_gathered(graph: Graph) -> Iterator[Gathered]:
    for node in graph.nodes:
        if str(node.target) == "_c10d_functional.all_gather_into_tensor.default":
            wait = nodes.sole_reader(node)
            is_awaited = wait and str(wait.target) == "_c10d_functional.wait_tensor.default"
            if wait and is_awaited and nodes.is_float(node):
                yield _along_another_dim(Gathered(node, wait, wait, 0))


def _along_another_dim(stacked: Gathered) -> Gathered:
    """The collective only joins along dimension 0. Copies after it make any other."""

    def moves(node: Node) -> list[Node]:
        return [user for user in node.users if op(user) in nodes.MOVES]

    shard = nodes.shape(stacked.shard)
    for node in sorted(filter(nodes.is_float, nodes.ancestors([stacked.wait], moves))):
        for dim in range(1, len(shard)):
            shape = (*shard[:dim], times(shard[dim], stacked.ranks), *shard[dim + 1 :])
            joined = Gathered(stacked.gather, stacked.wait, node, dim)
            if nodes.shape(node) == shape and _holds_each_shard(joined):
                return joined
    return stacked


def _holds_each_shard(joined: Gathered) -> bool:
    axes = frame(nodes.shape(joined.shard))
    for rank in range(joined.ranks):
        places = [Index.of(axis) for axis in axes]
        places[joined.dim] += times(axes[joined.dim].size, rank)
        here = Element(joined.whole, flatten(places, nodes.shape(joined.whole)))
        there = Element(joined.wait, Index.over(axes) + times(nodes.numel(joined.shard), rank))
        if there not in follow(here).exact:
            return False
    return nodes.value(joined.whole).dtype == nodes.value(joined.shard).dtype


def shard_of(view: View, source: Gathered) -> tuple[View, int] | None:
    """This rank's part of a view of `source.whole`, and the dimension that the ranks divide."""
    shape, dim = list(nodes.shape(source.whole)), source.dim
    ops: list[Op] = []

    def divided(shape: list[Size]) -> tuple[Size, ...]:
        return (*shape[:dim], quotient(shape[dim], source.ranks), *shape[dim + 1 :])

    for target, args in view.ops:
        if target is aten.reshape.default:
            outer, shape = product(shape[:dim]), list(args[0])
            starts = [at for at in range(len(shape)) if product(shape[:at]) == outer]
            if not starts or quotient(shape[dim := starts[-1]], source.ranks) is None:
                return None
            args = (divided(shape),)
        elif target is aten.permute.default:
            shape, dim = [shape[at] for at in args[0]], args[0].index(dim)
        elif target is aten.slice.Tensor and args[0] != dim:
            if not all(isinstance(each, int) for each in args):
                return None
            shape[args[0]] = len(range(*args[1:]))
        elif target is aten.flip.default and dim != len(shape) - 1:
            pass  # only ever of the last dimension
        elif target is not aten.view_as_real.default:  # which `nodes.shape` has counted in
            return None
        ops.append((target, args))
    return View(source.shard, tuple(ops), divided(shape)), dim
