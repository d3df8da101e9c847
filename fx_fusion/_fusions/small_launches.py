"""The single rows that a backward op reads share a launch, and so do those that its totals become.

Inductor finds nothing to fuse them by, but it computes all inputs of a `foreach` op in one kernel.
"""

import operator
from collections.abc import Iterable, Iterator

from torch.fx import Graph, Node

from fx_fusion._forms import ACTIVATION_DTYPES, Role, tensors_of
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.calls import backward_calls, form_of
from fx_fusion._inductor.graphs import config
from fx_fusion._library.backward.sum_runs import functional as sum_runs
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size

_MOST_VALUES = 2**16  # so few that the launch is most of a kernel's time


def share_small_launches(graph: Graph) -> None:
    build, output = Builder(graph), graph.output_node()
    for call, _ in backward_calls(graph):
        _share(filter(_has_its_own_launch, tensors_of(form_of(call), Role.TERM)), call, build)
    if finishes := set(graph.find_nodes(op="call_function", target=sum_runs)):
        returned = filter(_has_its_own_launch, output.all_input_nodes)
        _share((x for x in returned if finishes.intersection(_parts(x))), output, build)


def _share(inputs: Iterable[Node], reader: Node, build: Builder) -> None:
    rows = list(dict.fromkeys(inputs))
    if len(rows) < 2:
        return
    build.anchor, build.origin = reader, rows[0]
    together = build.call(aten._foreach_mul.Scalar, rows, 1)
    for number, row in enumerate(rows):
        result = build.call(operator.getitem, together, number)
        reader.replace_input_with(row, build.standing_in(row, result))


def _has_its_own_launch(node: Node) -> bool:
    """Whether it has one reader, and is computed from tensors that are in memory anyway."""
    views = list(nodes.origins(node, nodes.RESHAPES))
    if any(len(x.users) > 1 for x in views) or not _is_inlined(views[-1]):
        return False
    return all(_is_stored(x) or _only_moves(x) or _is_inlined(x) for x in _parts(node))


def _parts(node: Node) -> Iterator[Node]:
    return nodes.ancestors([node], lambda x: () if _is_stored(x) else x.all_input_nodes)


def _is_stored(node: Node) -> bool:
    is_made = nodes.namespace(node) == "fx_fusion" or op(node) in (aten.mm, aten.addmm)
    return is_made or node.op == "placeholder"


def _only_moves(node: Node) -> bool:
    return op(node) is operator.getitem or nodes.is_view(node)


def _is_inlined(node: Node) -> bool:
    is_float = nodes.is_real(node) and nodes.dtype(node) in ACTIVATION_DTYPES
    if not (is_float and _has_at_most(node, _MOST_VALUES)):
        return False
    if op(node) is aten.sum:
        unrolled = nodes.numel(node) * (config.unroll_reductions_threshold - 1)
        return _has_at_most(node.all_input_nodes[0], unrolled)
    return nodes.is_elementwise(node) and op(node) not in nodes.JOINS


def _has_at_most(node: Node, values: Size) -> bool:
    return isinstance(count := nodes.numel(node), int) and count <= values
