"""Keeps Inductor from faults that it has with sizes that are no numbers."""

from torch.fx import Graph

from fx_fusion._fusions.builder import Builder
from fx_fusion._torch import lowering
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.sizes import as_size


def spell_out_offsets(graph: Graph) -> None:
    """Inductor takes a view's offset for 0, and has a custom op write `x[0]` for `x[-1]`."""
    build = Builder(graph)
    for query in graph.find_nodes(op="call_function", target=aten.sym_storage_offset.default):
        views = nodes.ancestors(query.all_input_nodes, nodes.viewed)
        start = as_size(nodes.value(min(views)).storage_offset())
        if example_size(as_size(query)) and (start == 0 or lowering.KNOWS_INPUT_OFFSETS):
            build.answer(query)
            graph.erase_node(query)


def join_unknown_sizes(graph: Graph) -> None:
    """Inductor 2.11 asks whether a `cat`'s parts are channels last, and fails if data decides."""
    for join in graph.find_nodes(op="call_function", target=aten.cat.default):
        if nodes.is_tensor(join) and not example_size(nodes.numel(join)):
            lowering.join_any_sizes(join)
