"""The storage of what leaves a graph. This runs behind the passes that merge or drop nodes."""

import operator
from collections import defaultdict
from collections.abc import Container
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._compiler.overlaps import are_disjoint, base_of
from fx_fusion._fusions.builder import Builder, refresh_views
from fx_fusion._torch import lowering
from fx_fusion._torch.graphs import has_known_strides
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten


def separate_results(call: Node) -> None:
    """torch merges two equal calls that return lists, even if the caller gets both results."""
    build, calls = Builder(call.graph), [call]
    holders: dict[Any, list[Node]] = defaultdict(list)  # by the result's number
    build.anchor = build.origin = call
    for holder in sorted(user for user in call.users if user.target is operator.getitem):
        if (rank := len(holders[holder.args[1]])) == len(calls):
            calls.append(build.call(call.target, *call.args))  # type: ignore[arg-type]
        holders[holder.args[1]].append(holder)
        holder.update_arg(0, calls[rank])
    for again in calls[1:]:
        refresh_views(again)


def settle_unknown_strides(graph: Graph) -> None:
    """Inductor restores no strides that depend on data. It guesses, from what else it stores."""
    for result in filter(nodes.is_tensor, graph.output_node().all_input_nodes):
        if not has_known_strides(result) and nodes.is_elementwise(base := base_of(result)):
            lowering.keep_layout(base)


def separate_gradients(graph: Graph, with_twins: Container[Any]) -> None:
    """Autograd takes a gradient over as a leaf's `.grad` unless something else holds that very
    tensor. Two views of one result would become one storage, and each step would add to both."""
    build, output = Builder(graph), graph.output_node()
    gradients: Any = output.args[0]
    returned: dict[Node, list[Node]] = defaultdict(list)  # by base

    def is_safe_beside(x: Node, other: Node, base: Node) -> bool:
        # Inductor returns one tensor twice only for a whole buffer. A twin's result may be a view.
        makers = (base, *base.all_input_nodes[:1])
        is_one_tensor = x is other is base and all(n.target not in with_twins for n in makers)
        return is_one_tensor or are_disjoint(x, other, base)

    def apart(x: Any) -> Any:
        if not nodes.is_tensor(x) or (base := base_of(x)).op == "placeholder":
            return x
        if all(is_safe_beside(x, other, base) for other in returned[base]):
            returned[base].append(x)
            return x
        build.anchor, build.origin = output, x
        return build.call(aten.clone.default, x)

    output.update_arg(0, type(gradients)(map(apart, gradients)))
