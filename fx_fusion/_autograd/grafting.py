"""Puts the sites of a probe into Dynamo's graph, as calls of differentiable ops.

Only the readers of a site's results are changed. Its old nodes stay, for AOTAutograd to drop.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node, map_arg

from fx_fusion._autograd.placement import Placement, lineage
from fx_fusion._autograd.probe import Probe, Traced, example_of, traced
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Fusion
from fx_fusion._torch import dtensors
from fx_fusion.patterns.algebra.unproved import Limit
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.graph.sizes import as_size
from fx_fusion.patterns.sites.site import Site, between

# Prims have no derivative, and a view may not suit the strides of the real trace.
_INSTEAD: dict[Any, Any] = {
    prims.rev.default: aten.flip.default,
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def graft(
    probe: Probe,
    launches: Iterable[tuple[Fusion[Any], list[Site[Any]]]],
    before_rewriting: Callable[[Graph], None],
) -> dict[Site[Any], Node]:
    """The call that now computes each site."""
    placed = [(f, *each) for f, sites in launches for each in _placed(probe, sites)]
    builders: dict[Graph, _Grafter] = {}
    calls: dict[Site[Any], Node] = {}
    for fusion, sites, placement in sorted(placed, key=lambda each: each[2].first_reader.time):
        if (graph := placement.first_reader.node.graph) not in builders:
            before_rewriting(graph)
            builders[graph] = _Grafter(graph, probe)
        calls |= dict.fromkeys(sites, builders[graph].graft(fusion, sites, placement))
    for builder in builders.values():
        builder.finish()
    return calls


def _placed(probe: Probe, sites: list[Site[Any]]) -> list[tuple[list[Site[Any]], Placement]]:
    """Each site has a place of its own, if they have none together."""
    try:
        return [(sites, Placement.of(probe, sites))]
    except Limit:
        return [([site], Placement.of(probe, [site])) for site in sites]


def _pin_floats(site: Site[Any]) -> None:
    for node in between(site.replaced, site.leaves):
        for number in traced(node).owner.assumed:
            float(number)  # which adds a guard


class _Grafter(Builder):
    """While it works, the nodes that it uses have a `val`, as those of a post-grad graph do."""

    def __init__(self, graph: Graph, probe: Probe) -> None:
        super().__init__(graph)
        self._made: dict[Traced, Node] = {}  # the outputs of sites so far
        self._place = Placement({}, [])
        self._repeats: dict[tuple[Traced | Node, Node], Node] = {}
        for node in filter(probe.inputs.__contains__, graph.find_nodes(op="placeholder")):
            node.meta["val"] = probe.inputs[node]

    def graft(self, fusion: Fusion[Any], sites: Sequence[Site[Any]], place: Placement) -> Node:
        self.anchor, self.origin = place.first_reader.node, sites[-1].replaced[-1]
        self._place = place
        for site in sites:
            _pin_floats(site)
        results = fusion.emit(sites, self)
        for old, new in self.outputs(sites, results):
            self._made[traced(old.node)] = self.standing_in(old.node, new)
        for use in place.uses:
            new = self._derived(use.value, use.output, self._made[use.output])
            use.call.node.replace_input_with(use.argument, self._like(use.argument, new))
        return results[0].all_input_nodes[0]

    def finish(self) -> None:
        for node in self.graph.nodes:
            if "val" in node.meta:
                node.meta.setdefault("example_value", node.meta.pop("val"))
        module: Any = self.graph.owning_module
        module.recompile()

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        if target is prims.convert_element_type.default:  # `to` might not copy
            return super().call(aten._to_copy.default, args[0], dtype=args[1])
        return super().call(_INSTEAD.get(target, target), *args, **kwargs)

    def current(self, node: Node) -> Node:
        if node.graph is self.graph:
            return node
        leaf = traced(node)
        if output := next((each for each in lineage(leaf) if each in self._made), None):
            return self._derived(leaf, output, self._made[output])
        source = self._place.sources[leaf]
        holder, value = source.holder.node, nodes.value(source.value.node)
        if dtensors.is_dtensor(example := example_of(holder)):
            to_local = dtensors.to_local_like(example, self._place.replicated)
            holder = self.insert(to_local, (holder,), {}, value)
        holder.meta["val"] = value
        return self._derived(leaf, source.value, holder)

    def _like(self, argument: Node, node: Node) -> Node:
        """`node`, as a DTensor if `argument` is one. Each value stays one tensor."""
        example = example_of(argument)
        if dtensors.is_dtensor(example):
            if (argument, node) not in self._repeats:
                from_local = dtensors.from_local_like(example)
                self._repeats[argument, node] = self.insert(from_local, (node,), {}, None)
            node = self._repeats[argument, node]
        node.meta["example_value"] = example  # which tells a region what needs a gradient
        return node

    def _derived(self, wanted: Traced, given: Traced, node: Node) -> Node:
        """`wanted`, from a `node` that has the value `given`."""
        steps = list(lineage(wanted))
        if given not in steps:  # the two have the same elements, in the same order
            node = self.call(
                aten.reshape.default, node, tuple(map(as_size, nodes.value(wanted.node).shape))
            )
            return self.call(aten.to.dtype, node, nodes.value(wanted.node).dtype)
        for step in reversed(steps[: steps.index(given)]):
            node = self._repeat(step, node)
        return node

    def _repeat(self, step: Traced, x: Node) -> Node:
        """Two equal steps stay two tensors, as the model may return both."""
        if (step, x) not in self._repeats:
            args = map_arg(step.args[1:], as_size)
            self._repeats[step, x] = self.call(step.target, x, *args, **step.kwargs)
        return self._repeats[step, x]
