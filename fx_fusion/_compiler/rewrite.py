"""Replaces sites by functional ops."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion import _library
from fx_fusion._compiler.builder import Builder, make_room, refresh_views, substitute
from fx_fusion._forms import AdaLN, Field, NormRope, Role, codec, map_tensors
from fx_fusion._forms.codec import Name
from fx_fusion.patterns import nodes
from fx_fusion.patterns._torch import argument, example_size
from fx_fusion.patterns.linear_gelu import LinearGelu
from fx_fusion.patterns.nodes import aten, prims
from fx_fusion.patterns.recognise import live_nodes
from fx_fusion.patterns.simplify import copy_instead, rejoined
from fx_fusion.patterns.sites import Site
from fx_fusion.patterns.sizes import as_size
from fx_fusion.patterns.views import View

_OPS = {NormRope: _library.norm_rope.functional, AdaLN: _library.adaln.functional}
_MOST_RESULTS = 3


def rewrite(graph: Graph, sites: Sequence[Site]) -> dict[Site, Node]:
    """The op that now computes each site. A site that finds no place in the graph is declined."""
    rewriter, calls = _Rewriter(graph), dict[Site, Node]()
    for group in _launches([site for site in sites if not site.declined]):
        if call := rewriter.replace(_merged(group)):
            calls |= dict.fromkeys(group, call)
            continue
        for site in group:
            if len(group) > 1 and (call := rewriter.replace(site)):
                calls[site] = call
            else:
                site.declined = "one of its operands is computed from one of its results"
    if calls:
        rewriter.tidy()
    return calls


def _launches(sites: Sequence[Site]) -> Iterator[list[Site]]:
    """Groups the Q and K of one attention."""
    group: list[Site] = []
    for site in sites:
        if group and not (len(group) < _MOST_RESULTS and _belongs(site, group)):
            yield group
            group = []
        group.append(site)
    if group:
        yield group


def _belongs(site: Site, group: list[Site]) -> bool:
    def neighbours(each: Site) -> set[Node]:
        return {*each.leaves, *nodes.consumers(each.replaced[0], nodes.is_view)}

    if not (isinstance(site.form, NormRope) and isinstance(group[0].form, NormRope)):
        return False
    earlier = [node for each in group for node in each.replaced]
    if nodes.value(site.replaced[0]).device != nodes.value(earlier[0]).device:
        return False
    is_related = any(neighbours(site) & neighbours(each) for each in group)
    return is_related and not nodes.depends(site.leaves, earlier)


def _merged(group: list[Site]) -> Site:
    if len(group) == 1:
        return group[0]
    form = NormRope(tuple(site.form.results[0] for site in group))
    outputs = [replace(site.outputs[0], result=number) for number, site in enumerate(group)]
    return Site([part for site in group for part in site.parts], form, outputs)


def _has_pending_bias(node: Node) -> bool:
    """Whether `node` is a convolution's result, whose bias Inductor adds only where it is read.

    Rounding that sum would move a channel the same way in every token and every denoising step,
    which in Wan's patch embedding raises the final error by 40%.
    """
    *_, origin = nodes.origins(node, nodes.MOVES - nodes.JOINS)
    is_biased = nodes.op(origin) is aten.convolution and argument(origin, "bias") is not None
    return is_biased and nodes.dtype(node).itemsize < 4


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._build = Builder(graph)
        self._successor: dict[Node, Node] = {}  # of each node that an earlier site replaced
        self._results: list[Node] = []

    def replace(self, site: Site) -> Node | None:
        build = self._build
        anchor = make_room(site.replaced, [self._successor.get(node, node) for node in site.leaves])
        if anchor is None:
            return None
        build.anchor, build.origin = anchor, site.replaced[-1]
        device = nodes.value(site.replaced[0]).device
        if isinstance(site.form, LinearGelu):
            operands = [
                self._successor.get(view.node, view.node) for view in vars(site.form).values()
            ]
            call = build.call(_library.linear.linear_gelu, *operands)
            results = [call]
        else:
            call = self._call(_OPS[type(site.form)], site.form, device)
            count = len(nodes.value(call))
            results = [build.call(operator.getitem, call, number) for number in range(count)]
        self._results += results
        for output in site.outputs:
            successor = self._successor[output.node] = build.view(
                results[output.result], output.ops
            )
            output.node.replace_all_uses_with(successor)
            refresh_views(successor)
        return call

    def tidy(self) -> None:
        """Erases what the sites replaced, and the concatenations of what one op has joined."""
        self._release_size_queries()
        nodes.erase_unused([*self._successor, *self._results])
        views = nodes.ancestors(self._results, lambda n: filter(nodes.is_view, n.users))
        for cat in sorted({user for view in views for user in view.users}):
            if source := rejoined(cat):
                copy_instead(cat, source)

    def _release_size_queries(self) -> None:
        """A question about its size would keep a replaced node, and all before it, in the graph."""
        build = self._build
        live = live_nodes(build.graph, ())
        for query in build.graph.find_nodes(op="call_function", target=aten.sym_size.int):
            if query.args[0] in live or not example_size(size := as_size(query)):
                continue
            build.anchor = build.origin = query
            substitute(query, build.argument(size))
            nodes.erase_unused([query])

    def _call(self, op: Any, form: Any, device: torch.device) -> Node:
        inputs: list[tuple[Node, Name]] = []
        operands: dict[Node, Name] = {}
        counts = Counter[str]()

        def name_of(view: View, field: Field) -> Name:
            is_activation = field.role in (Role.INPUT, Role.STREAM)
            widens = is_activation and isinstance(form, AdaLN)
            node = self._tensor(view, device, is_activation=is_activation, widens=widens)
            if field.role is not Role.INPUT and node in operands:
                return operands[node]
            stem = "t" if field.role is Role.TERM else field.name
            name = Name(f"{stem}{counts[stem]}")
            counts[stem] += 1
            if field.role is Role.INPUT:
                inputs.append((node, name))
            else:
                operands[node] = name
            return name

        named = map_tensors(form, name_of)
        text = codec.encode([*(name for _, name in inputs), *operands.values()], named)
        return self._build.call(op, [node for node, _ in inputs], list(operands), text)

    def _tensor(
        self, view: View, device: torch.device, *, is_activation: bool, widens: bool
    ) -> Node:
        build, source = self._build, self._successor.get(view.node, view.node)
        if nodes.value(source).device != device:
            # A scalar on the host. Inductor passes it to a kernel in a way that CUDA graphs replay.
            one = build.shared(aten.full.default, (), 1.0, dtype=nodes.dtype(source), device=device)
            source = build.shared(aten.mul.Tensor, one, source)
        if widens and _has_pending_bias(source):
            source = build.shared(prims.convert_element_type.default, source, torch.float32)
        node = build.view(source, view.ops)
        has_channels = is_activation and view.shape and view.shape[-1] != 1
        if has_channels and as_size(nodes.value(node).stride(-1)) != 1:
            node = build.shared(aten.clone.default, node, memory_format=torch.contiguous_format)
        return node
