"""Adds nodes to a post-grad graph, each with the fake value that Inductor expects on it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node, map_arg

from fx_fusion._compiler import inductor
from fx_fusion._compiler.gathered import is_collective
from fx_fusion.patterns import nodes
from fx_fusion.patterns.nodes import aten, prims
from fx_fusion.patterns.readers import ATTENTION
from fx_fusion.patterns.sizes import as_size
from fx_fusion.patterns.views import Op

# "custom" holds the user's annotations, such as the stream that a node runs on.
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


class Builder:
    """Inserts before `anchor`, and credits new nodes to the source line of `origin`."""

    anchor: Node
    origin: Node

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._shared: dict[Any, Node] = {}

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        args = tuple(map(self.argument, args))
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(target, args, kwargs)
        node.meta.update(
            {key: self.origin.meta[key] for key in _PROVENANCE if key in self.origin.meta}
        )
        node.meta["val"] = inductor.run_fake(target, *args, **kwargs)
        return node

    def shared(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Like `call`, but returns an earlier node that is the same call."""
        key = (target, args, *kwargs.items())
        if key not in self._shared or not self._shared[key] < self.anchor:
            self._shared[key] = self.call(target, *args, **kwargs)
        return self._shared[key]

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
        if value.is_Integer:
            return int(value)
        for node, dim in self._size_sources.get(value, ()):
            if node < self.anchor:
                return node if dim is None else self.shared(aten.sym_size.int, node, dim)
        combine = functools.partial(self.shared, inductor.sympy_to_python(value))
        return functools.reduce(combine, value.args)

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


def make_room(outputs: Sequence[Node], leaves: Sequence[Node]) -> Node | None:
    """An anchor that comes after all of `leaves` and before all users of `outputs`.

    Users that come too early are moved. None if that is impossible, or would reorder side effects.
    """
    last = max(min(outputs), *leaves)
    early = set(
        nodes.ancestors(outputs, lambda node: [user for user in node.users if user <= last])
    )
    if early.intersection(leaves) or any(map(_has_effect, early)):
        return None
    anchor = last.next
    for node in sorted(each for each in early if each <= last):
        anchor.prepend(node)
    return min(early | {anchor})


def _has_effect(node: Node) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_collective(node) or (is_random and nodes.op(node) not in ATTENTION)


def substitute(node: Node, value: Node | int) -> None:
    """Like `replace_all_uses_with`, which takes no plain number."""
    for user in list(node.users):
        given = user.args, user.kwargs
        user.args, user.kwargs = map_arg(given, lambda each: value if each is node else each)


def refresh_views(node: Node) -> None:
    """Brings the strides of the views of `node` up to date."""

    def views(each: Node) -> list[Node]:
        # One that defines a size would define another. Inductor updates those itself.
        known = [user for user in each.users if not user.meta.get("unbacked_bindings")]
        return [user for user in known if nodes.is_view(user) or user.target is operator.getitem]

    for view in sorted(nodes.ancestors(views(node), views)):
        view.meta["val"] = inductor.run_fake(view.target, *view.args, **view.kwargs)
