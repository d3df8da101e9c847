"""The views that our ops read, as the backward is to save them. This is for the joint graph."""

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fx_fusion._fusions.builder import refresh_views
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import storage_id


def save_views_safely(graph: Graph) -> None:
    calls = (node for node in graph.nodes if nodes.namespace(node) == "fx_fusion")
    operands = {x for call in calls for x in call.all_input_nodes}
    found = nodes.ancestors(operands, lambda x: x.all_input_nodes[:1] if nodes.is_view(x) else ())
    for view in sorted(x for x in found if nodes.is_view(x) and nodes.is_tensor(x)):
        _restore_its_storage(view)
        if not nodes.fills_its_storage(view):
            _take_it_again(view)


def _restore_its_storage(view: Node) -> None:
    """As torch 2.16 drops an `x + 0` or an `x * 1`, it gives `x` the storage of that result.

    A saved view of a weight then passes for a tensor that the backward may overwrite.
    """
    source = view.all_input_nodes[0]
    base = source if nodes.is_tensor(source) else source.all_input_nodes[0]  # behind a split
    if storage_id(nodes.value(view)) != storage_id(nodes.value(base)):
        refresh_views(base)


def _take_it_again(view: Node) -> None:
    """A hook such as `save_on_cpu` closes its gaps, and the backward then refuses its strides.

    So its base is saved, which the view would have kept alive anyway.
    """
    view.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    view.meta.setdefault("ac_graph_id", 0)
