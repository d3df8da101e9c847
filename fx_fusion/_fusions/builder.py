"""Adds nodes to a post-grad graph, each with the fake value that Inductor expects on it."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from fx_fusion._forms.form import map_tensors, tensors_of
from fx_fusion._torch import inductor, lowering, sizes
from fx_fusion._torch.graphs import memory_order, storage_id
from fx_fusion.patterns.algebra.views import Op, View, is_dense
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.graph.readers import exact_nodes, is_only_read, trusted_layouts
from fx_fusion.patterns.graph.sizes import all_strides, as_size
from fx_fusion.patterns.sites.site import Output, Site

# "custom" holds the user's annotations, such as the stream that a node runs on.
PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Builder:
    """Inserts before `anchor`, and credits new nodes to the source line of `origin`."""

    anchor: Node
    origin: Node

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.successors: dict[Node, Node] = {}  # of each node that has been replaced
        self.spare: set[Node] = set()  # calls with effects that may go once nothing reads them
        self._shared: dict[Any, Node] = {}
        self._owners: dict[int, Node] = {}  # by storage
        self._trusted_in = functools.cache(trusted_layouts)
        self._exact_in = functools.cache(exact_nodes)

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        args = tuple(map(self.argument, args))
        return self.insert(target, args, kwargs, inductor.run_fake(target, *args, **kwargs))

    def insert(self, target: Callable[..., Any], args: Any, kwargs: Any, value: Any) -> Node:
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(
            {key: self.origin.meta[key] for key in PROVENANCE if key in self.origin.meta}
        )
        node.meta["val"] = value
        return node

    def shared(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Like `call`, but returns an earlier node that is the same call."""
        key = (target, args, *kwargs.items())
        if key not in self._shared or not self._shared[key] < self.anchor:
            self._shared[key] = self.call(target, *args, **kwargs)
        return self._shared[key]

    def inline(self, function: Callable[[Any], torch.Tensor], form: Any) -> Node:
        """The plain ops of `function`, which takes this form of views with tensors in it."""
        views = list(dict.fromkeys(tensors_of(form)))
        given = list(map(self.tensor, views))
        graph = inductor.trace(
            lambda *xs: function(map_tensors(form, lambda view, _: xs[views.index(view)])), given
        )
        made = dict(zip(graph.find_nodes(op="placeholder"), given, strict=True))
        for node in (each for each in graph.nodes if each.op == "call_function"):
            args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = self.call(node.target, *args, **kwargs)
        return made[graph.output_node().all_input_nodes[0]]

    def current(self, node: Node) -> Node:
        return self.successors.get(node, node)

    def replace(self, output: Output, successor: Node) -> None:
        node, users = output.node, set(output.readers or output.node.users)
        seen = self._copied_for(node, users, successor) if output.is_copied else successor
        seen = self.standing_in(node, seen)
        node.replace_all_uses_with(seen, users.__contains__)
        if not output.readers:
            self.successors[node] = successor if output.is_copied else seen
        refresh_views(seen)

    def _copied_for(self, node: Node, users: Iterable[Node], x: Node) -> Node:
        """`x` with the strides of `node`. Users that only lay it out as `x` is get `x` itself."""
        for user in users:
            is_alike = nodes.op(user) is aten.clone and nodes.strides(user) == nodes.strides(x)
            if is_alike and is_only_read(user):
                user.update_arg(0, x)
        order = memory_order(nodes.value(node))
        if nodes.strides(x) == nodes.strides(node):
            if nodes.fills_its_storage(x) and self._may_share(node, x):
                return x
            x = self.copy(x, order[::-1])  # or Inductor would drop the next
        copy = self.copy(x, order)
        if node in self._trusted_in(node.graph):
            lowering.keep_layout(copy if nodes.is_elementwise(copy) else copy.all_input_nodes[0])
        return copy

    def _may_share(self, node: Node, x: Node) -> bool:
        """Of the nodes that come to be one storage, one may be written or leave the graph."""
        storage = storage_id(nodes.value(x))
        return is_only_read(node) or self._owners.setdefault(storage, node) is node

    def copy(self, x: Node, order: Sequence[int]) -> Node:
        """A dense copy, with these dimensions from the outermost in memory."""
        dense = {"memory_format": torch.contiguous_format}
        if list(order) == sorted(order):
            return self.call(aten.clone.default, x, **dense)
        copy = self.call(aten.clone.default, self.call(aten.permute.default, x, order), **dense)
        return self.call(aten.permute.default, copy, [*map(order.index, range(len(order)))])

    def channels_last(self, x: Node) -> Node:
        """`x` in memory, with dimension 1 innermost."""
        order = (0, *range(2, nodes.value(x).dim()), 1)
        if not is_dense(x, order):
            layout = torch.channels_last if len(order) == 4 else torch.channels_last_3d
            x = self.shared(aten.clone.default, x, memory_format=layout)
        if nodes.is_elementwise(x):
            lowering.keep_layout(x)
        return x

    def standing_in(self, node: Node, successor: Node) -> Node:
        """`successor`, with all of the strides of `node` where Inductor will compare them."""
        if node not in self._exact_in(node.graph):
            return successor
        wanted = all_strides(nodes.value(node))
        if wanted == all_strides(nodes.value(successor)):
            return successor
        offset = as_size(nodes.value(successor).storage_offset())
        return self.call(aten.as_strided.default, successor, nodes.shape(node), wanted, offset)

    def outputs(
        self, sites: Sequence[Site[Any]], results: Sequence[Node]
    ) -> Iterator[tuple[Output, Node]]:
        """Each output of the sites, and its view of the results of their launch."""
        first = 0
        for site in sites:
            for output in site.outputs:
                yield output, self.view(results[first + output.result], output.ops)
            first += 1 + max(output.result for output in site.outputs)

    def tensor(self, view: View) -> Node:
        """A site's operand, on the device of `origin`."""
        source, device = self.current(view.node), nodes.value(self.origin).device
        if nodes.value(source).device != device:
            # A scalar on the host. Inductor passes it to a kernel in a way that CUDA graphs replay.
            one = self.shared(aten.full.default, (), 1.0, dtype=nodes.dtype(source), device=device)
            source = self.shared(aten.mul.Tensor, one, source)
        return self.view(source, view.ops)

    def answer(self, query: Node) -> None:
        """Replaces a question about a size by that size, so that it needs its tensor no longer."""
        self.anchor = self.origin = query
        size = self.argument(as_size(query))
        for user in list(query.users):  # `replace_all_uses_with` takes no plain number
            given = user.args, user.kwargs
            user.args, user.kwargs = map_arg(given, lambda each: size if each is query else each)

    def view(self, node: Node, ops: Iterable[Op]) -> Node:
        for target, args in ops:
            if target is aten.flip.default:  # which Inductor only takes in its decomposed form
                target, args = (
                    prims.rev.default,
                    (tuple(d % nodes.value(node).dim() for d in args[0]),),
                )
            node = self.shared(target, node, *args)
        return node

    def argument(self, value: Any) -> Any:
        """Symbolic sizes become nodes: Inductor cannot take them as constants."""
        if isinstance(value, list | tuple):
            return [self.argument(each) for each in value]
        if not isinstance(value, sympy.Expr):
            return value
        for node, dim in self._size_sources.get(value, ()):
            if node < self.anchor:
                return node if dim is None else self.shared(aten.sym_size.int, node, dim)
        return sizes.compute(value, self.shared)

    @functools.cached_property
    def _size_sources(self) -> dict[sympy.Expr, list[tuple[Node, int | None]]]:
        sources: dict[sympy.Expr, list[tuple[Node, int | None]]] = {}
        for node in self.graph.nodes:
            found: Any = []
            if isinstance(value := nodes.value(node), torch.SymInt):
                found = [(value, None)]
            elif isinstance(value, torch.Tensor):
                found = [(size, dim) for dim, size in enumerate(value.shape)]
            for size, dim in found:
                # Inner tensors only supply what nothing before them has: a data-dependent size.
                size = as_size(size)
                is_new = not isinstance(size, int) and size.is_Symbol and size not in sources
                if not isinstance(size, int) and (
                    dim is None or node.op == "placeholder" or is_new
                ):
                    sources.setdefault(size, []).append((node, dim))
        return sources


def refresh_views(node: Node) -> None:
    """Brings the strides of the views of `node` up to date."""

    def views(each: Node) -> list[Node]:
        # One that defines a size would define another. Inductor updates those itself.
        known = [user for user in each.users if not user.meta.get("unbacked_bindings")]
        return [user for user in known if nodes.is_view(user) or user.target is operator.getitem]

    for view in sorted(nodes.ancestors(views(node), views)):
        view.meta["val"] = inductor.run_fake(view.target, *view.args, **view.kwargs)
