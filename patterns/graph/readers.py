"""Which readers of a tensor could tell other strides, or shared storage, from eager's.

Both go by allow-lists: an op that is not listed here can tell.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, Node

from fx_fusion._torch.graphs import (
    argument,
    compares_strides,
    restrided_outputs,
    schema,
    storage_id,
    wrapped_writes,
)
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims

SCALED_MATMULS = {aten._scaled_mm, aten._scaled_mm_v2}
MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, *SCALED_MATMULS, aten._int_mm}
ATTENTION = {
    aten._scaled_dot_product_flash_attention, aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_efficient_attention, aten._scaled_dot_product_cudnn_attention,
}  # fmt: skip
REDUCTIONS = {
    aten.sum, aten.mean, aten.var, aten.var_mean, aten.amax, aten.amin, aten.max, aten.min,
    aten.any, aten.prod, aten.cumsum,
}  # fmt: skip
_BY_STORAGE = {aten.as_strided, aten.as_strided_scatter}  # these may see beside a view
_COMPUTATIONS = {*ATTENTION, *REDUCTIONS, aten.convolution, prims.fma}
_WRITES = {aten.copy_, aten.index_put, aten.index_put_}
# Not `view`, `view_as_complex` or `as_strided`, which need certain strides.
_REARRANGEMENTS = {
    *nodes.SLICES, *nodes.JOINS, *nodes.COPIES, operator.getitem,
    aten.reshape, aten.squeeze, aten.unsqueeze, aten.alias, aten.permute, aten.expand, aten.repeat,
    aten.view_as_real, prims.rev, aten.constant_pad_nd,
    aten.index, aten._unsafe_index, aten.gather, aten.embedding, *_WRITES,
}  # fmt: skip


def rigid_nodes(graph: Graph) -> set[Node]:
    """The nodes that must keep their strides, for a reader of theirs or one further on."""
    readers = (node for node in graph.nodes if node.op != "output" and not takes_any_strides(node))
    return _with_layout_sources([*_inputs_of(readers), *_rigid_results(graph.output_node())])


def exact_nodes(graph: Graph) -> set[Node]:
    """The rigid nodes that must also keep the strides of their dimensions of size 1.

    For a custom op that writes, Inductor 2.11 would restore those by a copy onto itself, and fail.
    """
    readers = *filter(compares_strides, graph.nodes), *wrapped_writes(graph)
    return _with_layout_sources(_inputs_of(readers))


def trusted_layouts(graph: Graph) -> set[Node]:
    """The nodes whose strides Inductor takes for granted on behalf of a reader, and would not
    restore. It does for a convolution."""

    def sources(node: Node) -> list[Node]:
        is_anew = has_its_own_layout(node) or op(node) is aten.convolution
        return [] if is_anew else node.all_input_nodes

    compared = set(_inputs_of(filter(compares_strides, graph.nodes)))
    addressed = set(_inputs_of(node for node in graph.nodes if op(node) in _BY_STORAGE))
    return {*nodes.ancestors(compared, sources), *nodes.ancestors(addressed, nodes.viewed)}


def _inputs_of(readers: Iterable[Node]) -> Iterator[Node]:
    return (each for reader in readers for each in reader.all_input_nodes)


def _with_layout_sources(roots: Iterable[Node]) -> set[Node]:
    def sources(node: Node) -> list[Node]:
        return [] if has_its_own_layout(node) else node.all_input_nodes

    return set(nodes.ancestors(set(roots), sources))


def _rigid_results(output: Node) -> Iterator[Node]:
    """Inductor restores a result's strides by a copy, which has no gaps and shares no storage.

    It does not restore those that the backward, or the caller of a subgraph, expects.
    """
    restrided, results = restrided_outputs(output), filter(nodes.is_tensor, output.all_input_nodes)
    sharing: dict[int, list[Node]] = defaultdict(list)
    for node in results:
        sharing[storage_id(nodes.value(node))].append(node)
    for first, *others in sharing.values():
        if others or first not in restrided or not nodes.fills_its_storage(first):
            yield from (first, *others)


def takes_any_strides(node: Node) -> bool:
    """Whether the node's values are the same for any strides of its inputs."""
    if op(node) is aten._assert_tensor_metadata:
        return argument(node, "stride") is None
    is_flexible = torch.Tag.flexible_layout in getattr(node.target, "tags", ())
    is_listed = op(node) in _REARRANGEMENTS or _computes(node) or not nodes.reads_values(node)
    return is_listed or (is_flexible and nodes.namespace(node) not in ("aten", "prims"))


def has_its_own_layout(node: Node) -> bool:
    """Nearly any other op, attention too, may lay out its result as its input is."""
    if op(node) is aten.clone:
        return argument(node, "memory_format") == torch.contiguous_format
    if op(node) is aten.convolution:  # in one dimension, torch makes its input contiguous first
        return bool(nodes.value(node).dim() == 3)
    return (
        op(node) in MATMULS or nodes.namespace(node) == "fx_fusion" or not nodes.reads_values(node)
    )


def is_only_read(node: Node) -> bool:
    """Whether the node neither leaves the graph nor could be written by an op that Inductor puts
    in place. Of tensors that come to share their storage, all but one must be so."""
    readers = nodes.consumers(node, _may_be_its_input)
    return all(_computes(each) or _is_functional_custom_op(each) for each in readers)


def _is_functional_custom_op(node: Node) -> bool:
    is_custom = schema(node) is not None and nodes.namespace(node) not in ("aten", "prims")
    return is_custom and not (
        nodes.writes(node) or nodes.is_view(node) or nodes.is_collective(node)
    )


def _may_be_its_input(node: Node) -> bool:
    """Inductor drops a copy where it sees no need for one."""
    is_first_power = op(node) is aten.pow and bool(node.args[1] == 1)
    is_move = op(node) in (*_REARRANGEMENTS, aten.view.dtype) and op(node) not in _WRITES
    is_scatter = op(node) in nodes.JOINS and op(node) is not aten.cat
    return is_first_power or (is_move and not is_scatter and not _joins_several(node))


def _joins_several(node: Node) -> bool:
    """The parts of one tensor could be joined into that tensor itself."""
    parts = argument(node, "tensors") if op(node) is aten.cat else ()
    return len({storage_id(nodes.value(part)) for part in parts if nodes.is_tensor(part)}) > 1


def _computes(node: Node) -> bool:
    """Whether the node makes a new tensor from its inputs' values alone."""
    tags = getattr(node.target, "tags", ())
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    if nodes.namespace(node) == "aten" and is_pointwise:
        return not nodes.writes(node)
    is_ours = nodes.namespace(node) == "fx_fusion"
    return is_ours or op(node) in MATMULS or op(node) in _COMPUTATIONS or _joins_several(node)
