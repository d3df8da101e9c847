"""Keeps Inductor from reading a tensor for its old value after a custom op has written it.

It computes elementwise work within its readers, and so may put it off past such a write. It does
not if the work has many inputs, and so a fusion next to it can bring the fault out.
"""

from torch.fx import Graph, Node

from fx_fusion._compiler.overlaps import base_of
from fx_fusion._torch import lowering
from fx_fusion._torch.graphs import wrapped_writes
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.readers import MATMULS


def read_before_writes(graph: Graph) -> None:
    for write in wrapped_writes(graph):
        for base in map(base_of, filter(nodes.is_tensor, write.all_input_nodes)):
            for reader in filter(_may_wait, nodes.consumers(base, nodes.is_view)):
                if reader < write and any(x > write for x in nodes.consumers(reader, _may_wait)):
                    lowering.store(reader)


def _may_wait(node: Node) -> bool:
    is_built_in = nodes.namespace(node) in ("aten", "prims") or nodes.is_view(node)
    return is_built_in and nodes.is_tensor(node) and nodes.op(node) not in MATMULS
