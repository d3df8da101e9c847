"""Spares the finders some spellings, on a copy of the graph.

The graph itself gets only those simplifications that belong to a site which is fused.
"""

from collections.abc import Collection, Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._forms.form import map_tensors
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index, flatten, frame
from fx_fusion.patterns.algebra.trails import follow
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.graph.sizes import as_size
from fx_fusion.patterns.sites.site import Declined, Site, between


class Draft:
    """`graph` is the simplified copy, in which nothing can look through the `opaque` nodes.

    Those are given if autograd has yet to run. Repeated casts then stay apart, as their gradients
    are summed in the wider dtype.
    """

    def __init__(self, graph: Graph, opaque: Collection[Node] | None = None) -> None:
        casts = graph.nodes if opaque is None else ()
        self._twins = dict(pair for node in casts for pair in _repeated_casts(node))
        opaque = opaque or ()
        self._copies = {n: x for n in graph.nodes if n not in opaque and (x := rejoined(n))}
        squeezes = list(filter(_selects_all, graph.nodes))
        self.graph, self._originals = graph, dict[Node, Node]()
        if not (self._twins or self._copies or squeezes or opaque):
            return

        self.graph, drafted = Graph(graph.owning_module), dict[Node, Node]()
        for node in graph.nodes:
            drafted[node] = self.graph.node_copy(node, drafted.__getitem__)
        self._originals = {copy: node for node, copy in drafted.items()}
        for node in squeezes:
            select = drafted[node]
            select.target, select.args = aten.squeeze.dim, select.args[:2]
        for node in opaque:
            drafted[node].target = Draft  # any callable that no finder knows
        for cat, source in self._copies.items():
            copy_instead(drafted[cat], drafted[source])
        for twin, first in self._twins.items():
            _share(drafted[twin], drafted[first])

    def adopt(self, sites: Collection[Site[Any]]) -> None:
        """Simplifies the graph itself where these sites of the draft lie."""
        if not (self._twins or self._copies):
            return
        inner = {self._original(n) for site in sites for n in between(site.replaced, site.leaves)}
        for cat, source in self._copies.items():
            if cat in inner or source in inner:
                copy_instead(cat, source)
        for twin, first in self._twins.items():
            if first in inner:
                _share(twin, first)

    def original(self, found: Site[Any] | Declined) -> Site[Any] | Declined:
        """What was found in the draft, in the graph itself."""

        def moved(each: Any, _: object = None) -> Any:
            return replace(each, node=self._original(each.node))

        subjects = tuple(map(moved, found.subjects))
        if isinstance(found, Declined):
            return Declined(subjects, found.reason, tuple(map(self._original, found.replaced)))
        outputs = tuple(
            replace(moved(each), readers=tuple(map(self._original, each.readers)))
            for each in found.outputs
        )
        form, core = map_tensors(found.form, moved), frozenset(map(self._original, found.core))
        return Site(form, outputs, subjects, core, found.is_second_result)

    def _original(self, node: Node) -> Node:
        return self._originals.get(node, node)


def rejoined(cat: Node) -> Node | None:
    """`x`, if `cat` is `cat(split(x))` and the two could share their storage."""
    if op(cat) is not aten.cat or not nodes.is_real(cat) or not views.is_row_major(cat):
        return None
    shape, parts = nodes.shape(cat), argument(cat, "tensors")
    if not all(nodes.is_view(part) and nodes.numel(part) != 0 for part in parts):
        return None
    if any(nodes.value(part).dtype != nodes.value(cat).dtype for part in parts):
        return None
    dim, start = argument(cat, "dim") % nodes.value(cat).dim(), 0
    sources: Container[Node] | None = None
    for part in parts:
        axes = frame(nodes.shape(part))
        placed = [Index.of(axis) + (start if at == dim else 0) for at, axis in enumerate(axes)]
        exact = follow(Element(part, Index.over(axes))).exact
        here = [each.node for each in exact if each.index == flatten(placed, shape)]
        sources = here = [node for node in here if sources is None or node in sources]
        if not here:
            return None
        start = as_size(start + axes[dim].size)
    for source in here:
        same = nodes.shape(source) == shape and nodes.value(source).dtype == nodes.value(cat).dtype
        if same and _is_computed(source):
            is_its_only_use = nodes.consumers(source, nodes.is_view) == [cat]
            return source if is_its_only_use or is_only_read(cat) else None
    return None


def copy_instead(cat: Node, source: Node) -> None:
    """Inductor drops the copy if `source` has the same strides."""
    parts = cat.all_input_nodes
    cat.target, cat.args = aten.clone.default, (source,)
    cat.kwargs = {"memory_format": torch.contiguous_format}
    nodes.erase_unused(parts)


def _is_computed(node: Node) -> bool:
    """An input may be written later, and Inductor would drop a copy of it all the same."""
    *_, origin = nodes.origins(node, nodes.MOVES - {prims.convert_element_type})
    return origin.op == "call_function" and not nodes.is_view(origin)


def _selects_all(node: Node) -> bool:
    """Selecting the only entry of a dimension drops no value."""
    if op(node) is not aten.select or not nodes.is_float(node) or len(node.args) != 3:
        return False
    size = nodes.value(argument(node, "self")).shape[argument(node, "dim")]
    return as_size(size) == 1 and argument(node, "index") in (0, -1)


def _repeated_casts(node: Node) -> Iterator[tuple[Node, Node]]:
    """Autocast casts a tensor again for each linear layer that reads it."""
    if len(node.users) < 2 or not nodes.is_float(node):
        return
    first: dict[torch.dtype, Node] = {}
    for cast in sorted(user for user in node.users if op(user) is prims.convert_element_type):
        if nodes.value(cast).dtype.itemsize < nodes.value(node).dtype.itemsize:
            kept = first.setdefault(nodes.value(cast).dtype, cast)
            if kept is not cast and is_only_read(cast):
                yield cast, kept


def _share(twin: Node, first: Node) -> None:
    twin.replace_all_uses_with(first)
    twin.graph.erase_node(twin)
