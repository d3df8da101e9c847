"""One element of a tensor, for all values of its axes."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass

from torch.fx import Node

from fx_fusion.patterns.algebra.index import Axis, Index, flatten, frame
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import product


@dataclass(frozen=True)
class Element:
    node: Node
    index: Index

    @staticmethod
    def whole(node: Node) -> Element:
        return Element(node, Index.over(frame(nodes.shape(node))))

    def substitute(self, axis: Axis, value: Index) -> Element:
        return Element(self.node, self.index.substitute(axis, value))

    def operand(self, source: Node) -> Element:
        """The element of `source` that broadcasting brings to this one."""
        if nodes.value(source).is_complex() and not nodes.value(self.node).is_complex():
            raise Unproved("a real number comes from a complex one")
        own, theirs = nodes.shape(self.node), nodes.shape(source)
        if product(theirs) == 1:
            return Element(source, Index())
        padded = (1,) * (len(own) - len(theirs)) + theirs
        if padded == own:
            return Element(source, self.index)
        if any(other not in (1, size) for size, other in zip(own, padded, strict=True)):
            # Equal sizes that are spelled differently: each tensor is indexed by its own.
            parts = zip(self.index.unflatten(own), padded, strict=True)
            return Element(source, flatten([Index() if n == 1 else at for at, n in parts], padded))
        # Neighbouring dimensions that are all broadcast, or all not, may share an axis.
        dims = [(size, other != 1) for size, other in zip(own, padded, strict=True) if size != 1]
        runs = itertools.groupby(dims, key=operator.itemgetter(1))
        merged = [(product(size for size, _ in run), is_kept) for is_kept, run in runs]
        index, places = Index(), self.index.unflatten([size for size, _ in merged])
        for part, (size, is_kept) in zip(places, merged, strict=True):
            index = index * size + part if is_kept else index
        return Element(source, index)
