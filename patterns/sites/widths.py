"""The symbols that must be numbers for a site to be found and fused.

A kernel is built for one width, so the graph may as well be. In a model the weights see to that,
but under `dynamic=True` nothing fixes the widths of a bare function. A guard could cost a
recompilation, so only the widths of fused sites get one: a norm over time keeps its symbol.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.readers import REDUCTIONS
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.sites.site import Site, between

_ON_ROWS = {*ARITHMETIC, aten.clamp_min}


def has_symbolic_widths(graph: Graph) -> bool:
    return any(_symbols_of(node) for node in graph.nodes if op(node) in _ON_ROWS)


def width_symbols(site: Site[Any]) -> Iterator[Size]:
    inner, statistics = between(site.replaced, site.leaves), set[Node]()
    for node in sorted(inner):
        inputs = set(filter(_varies, node.all_input_nodes))
        if op(node) in REDUCTIONS or (inputs and inputs <= statistics):
            statistics.add(node)  # whose last dimension may be the tokens
        elif op(node) in _ON_ROWS:
            for each in {node, *node.all_input_nodes} - statistics:
                yield from _symbols_of(each)
        elif node in site.replaced:
            yield from _symbols_of(node)
        for size in nodes.shape(node) if nodes.is_float(node) else ():
            is_one_chunk = op(node) is operator.getitem and example_size(size) == 1
            if is_one_chunk and not isinstance(size, int):
                yield from size.free_symbols  # the number of rows in a table of scales and shifts


def _varies(node: Node) -> bool:
    is_number = not nodes.is_tensor(node) or not nodes.shape(node) or op(node) is aten.full
    return op(node) in REDUCTIONS or not is_number


def _symbols_of(node: Node) -> set[Size]:
    """Those of the last dimension, and of the one before it where the last holds a pair."""
    found: set[Size] = set()
    for size in reversed(nodes.shape(node)[-3:] if nodes.is_float(node) else ()):
        found |= set() if isinstance(size, int) else size.free_symbols
        if example_size(size) != 2:
            break
    return found
