"""Where a probe's site lies in Dynamo's graph: what holds its leaves, and who reads its results."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch.fx import Node, map_arg

from fx_fusion._autograd.probe import Call, Holder, Probe, Traced, example_of, examples_of, traced
from fx_fusion._torch import dtensors, sizes
from fx_fusion._torch.graphs import example_size, example_sizes
from fx_fusion.patterns.algebra.unproved import Limit
from fx_fusion.patterns.algebra.views import is_row_major
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.graph.sizes import as_size, strides_that_matter
from fx_fusion.patterns.sites.site import Site, between

_OTHER_STRIDES = "in training, its result must have eager's strides"
_KEEP_THE_ORDER = {*nodes.RESHAPES, aten.clone, prims.convert_element_type}
_REPEATABLE = {
    *_KEEP_THE_ORDER,
    *nodes.SLICES,
    *nodes.COMPLEX_VIEWS,
    aten.permute,
    aten.expand,
    getitem,
}


@dataclass(frozen=True)
class Use:
    """`call` reads a site's `output` through its `argument`, whose value is `value`."""

    call: Call
    argument: Node
    value: Traced
    output: Traced


@dataclass(frozen=True)
class Source:
    """A leaf can be had from `holder`, whose value is `value`."""

    holder: Holder
    value: Traced


@dataclass(frozen=True)
class Placement:
    sources: dict[Traced, Source]  # by leaf
    uses: list[Use]

    @property
    def first_reader(self) -> Call:
        return min((use.call for use in self.uses), key=lambda call: call.time)

    @property
    def replicated(self) -> frozenset[dtensors.MeshDim]:
        """Where the results are DTensors, the dimensions of the mesh that do not shard them."""
        return dtensors.replicated_dims(example_of(self.uses[0].argument))

    @staticmethod
    def of(probe: Probe, sites: Sequence[Site[Any]]) -> "Placement":
        """For one call, just before the first reader. Raises `Limit` if there is no such place."""
        uses = [use for site in sites for use in _uses(probe, site)]
        if not uses:
            raise Limit("nothing reads its result")
        first = Placement({}, uses).first_reader
        if not first.has_gradients_on:
            raise Limit("its result is first read with gradients off")
        leaves = [traced(leaf) for site in sites for leaf in site.leaves]
        sources = {leaf: _source(probe, leaf, first) for leaf in leaves}
        results = [example_of(use.argument) for use in uses]
        operands = [example_of(each.holder.node) for each in sources.values()]
        if not all(map(dtensors.is_even, results + operands)):
            raise Limit("in training, its DTensors must be replicated or evenly sharded")
        if len(set(map(dtensors.replicated_dims, results))) > 1:
            raise Limit("in training, its results must be sharded on the same ranks")
        return Placement(sources, uses)


def lineage(value: Traced, through: Container[Any] = _REPEATABLE) -> Iterator[Traced]:
    """`value`, and each value that it is a view or a cast of."""
    yield value
    while _is_among(value, through):
        yield (value := traced(value.args[0]))


def _is_among(value: Traced, ops: Container[Any]) -> bool:
    if value.is_opaque:
        return False
    if value.target is getitem:
        return getitem in ops and _is_among(traced(value.args[0]), ops)
    if nodes.op_of(value.target) not in ops:
        return False
    return _have_sources(map_arg(value.args[1:], as_size))


def _have_sources(arguments: Any) -> bool:
    """The probe has symbols of its own for what depends on data."""
    return sizes.are_computable(arguments, lambda x: x.is_integer and x in example_sizes())


def _uses(probe: Probe, site: Site[Any]) -> Iterator[Use]:
    ends = (*site.leaves, *site.replaced)
    shapes = [nodes.shape(node) for node in ends]
    if not (
        all(example_size(nodes.numel(x)) for x in ends) and _have_sources([shapes, site.view_ops])
    ):
        raise Limit("in training, its sizes may not depend on data, or on an unusual function")
    if not all(output.keeps_strides for output in site.outputs):
        raise Limit(_OTHER_STRIDES)
    inner, outputs = between(site.replaced, site.leaves), set(map(traced, site.replaced))
    if _sums_gradients_in_float16(site, inner):
        raise Limit("autograd sums its gradients in float32, where float16 could overflow")

    def passes(node: Node) -> bool:
        return _is_among(traced(node), _REPEATABLE) and traced(node) not in outputs

    for output in site.replaced:
        for reader in nodes.consumers(output, passes):
            if reader not in inner:
                yield from _uses_by(probe, traced(reader).owner, traced(output), outputs)


def _sums_gradients_in_float16(site: Site[Any], inner: Container[Node]) -> bool:
    """As where the site reads through a cast that has another reader, or joins two casts."""
    halves = [each.result for each in site.outputs if nodes.dtype(each.node) == torch.float16]
    casts = (
        user
        for leaf in site.leaves
        if nodes.dtype(leaf) == torch.float16
        for user in nodes.consumers(leaf, nodes.is_view)
        if user in inner and nodes.op(user) is prims.convert_element_type
    )
    readers = (each for cast in casts for each in nodes.consumers(cast, nodes.is_view))
    return len(set(halves)) < len(halves) or not all(each in inner for each in readers)


def _uses_by(probe: Probe, call: Call, output: Traced, outputs: Container[Traced]) -> list[Use]:
    def is_from_output(value: Traced) -> bool:
        return next((each for each in lineage(value) if each in outputs), None) is output

    found = {x: value for x, value in call.arguments.items() if is_from_output(value)}
    if not found:
        # The site ends within the call, as with the cast that autocast puts into a linear layer.
        before = set(lineage(output, _KEEP_THE_ORDER))
        found = {
            x: value
            for x, value in call.arguments.items()
            if not before.isdisjoint(lineage(value, _KEEP_THE_ORDER))
            and _lie_alike(value.node, output.node)
        }
    if not found or call.node.graph is not output.owner.node.graph:
        raise Limit("in training, a site cannot end within a torch function, or in an input")
    for argument, value in found.items():
        if probe.last_write(argument) >= call.time or probe.is_in_an_input(argument):
            raise Limit("in training, its result may be no input, and may not be written later")
        if nodes.strides(value.node) != strides_that_matter(*examples_of(argument)):
            raise Limit(_OTHER_STRIDES)
    return [Use(call, x, value, output) for x, value in found.items()]


def _lie_alike(first: Node, second: Node) -> bool:
    if nodes.shape(first) == nodes.shape(second):
        return nodes.strides(first) == nodes.strides(second)
    return is_row_major(first) and is_row_major(second)


def _source(probe: Probe, leaf: Traced, reader: Call) -> Source:
    """The backward reads a leaf again, so nothing may write to its holder any more."""
    result = leaf.owner.result  # a linear layer, say, returns a view of its matmul
    is_within_call = result and not leaf.holders and leaf in lineage(result, _KEEP_THE_ORDER)
    for value in [result] if result and is_within_call else lineage(leaf):
        for holder in value.holders:
            is_in_reach = holder.node.graph is reader.node.graph and holder.time < reader.time
            if is_in_reach and probe.last_write(holder.node) <= holder.time:
                return Source(holder, value)
    raise Limit(
        "in training, its operands must be ready before its result is read, and stay as they are"
    )
