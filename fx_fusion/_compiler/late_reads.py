"""Keeps Inductor from reading a tensor for its old value after that has been overwritten.

It has two such faults. Whether they show depends on what it stores, and so a fusion nearby can
bring them out.
"""

from torch.fx import Graph, Node

from fx_fusion._compiler.overlaps import base_of
from fx_fusion._fusions.builder import Builder
from fx_fusion._torch import lowering
from fx_fusion._torch.graphs import wrapped_writes
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.readers import MATMULS

_PUT_IN_PLACE = {aten.index_put, aten._unsafe_index_put, aten.slice_scatter, aten.select_scatter}


def read_before_writes(graph: Graph) -> None:
    """Elementwise work is done within its readers, which may come after a custom op's write."""
    for write in wrapped_writes(graph):
        for base in map(base_of, filter(nodes.is_tensor, write.all_input_nodes)):
            for reader in filter(_may_wait, nodes.consumers(base, nodes.is_view)):
                if reader < write and any(x > write for x in nodes.consumers(reader, _may_wait)):
                    lowering.store(reader)


def copy_into_written_joins(graph: Graph) -> None:
    """A part of a `cat` may be stored only there, and is then lost if the whole is written."""
    build = Builder(graph)
    written = [x for node in wrapped_writes(graph) for x in node.all_input_nodes]
    written += [node.all_input_nodes[0] for node in graph.nodes if nodes.op(node) in _PUT_IN_PLACE]
    joins = (base_of(x) for x in written if nodes.is_tensor(x))
    for join in dict.fromkeys(x for x in joins if nodes.op(x) is aten.cat):
        build.anchor = build.origin = join
        for part in filter(_has_other_readers, join.all_input_nodes):
            join.replace_input_with(part, build.call(aten.clone.default, part))


def _has_other_readers(part: Node) -> bool:
    return any(len(each.users) > 1 for each in nodes.origins(part, nodes.MOVES - nodes.JOINS))


def _may_wait(node: Node) -> bool:
    is_built_in = nodes.namespace(node) in ("aten", "prims") or nodes.is_view(node)
    return is_built_in and nodes.is_tensor(node) and nodes.op(node) not in MATMULS
