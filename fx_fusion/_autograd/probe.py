"""Dynamo's graph as decomposed ATen, with the way back from each ATen node.

What the backward saves is settled before any post-grad pass runs, so a site in a training graph has
to be replaced in Dynamo's graph. The finders cannot read that one. They read this probe, which is
traced as AOTAutograd will trace the forward, and is then thrown away.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fx_fusion._torch import dtensors
from fx_fusion._torch.autograd import tree_leaves
from fx_fusion._torch.graphs import storage_id

TRACED = "fx_fusion_traced"  # in the `meta` of each node of a probe


@dataclass(eq=False)
class Call:
    """A node of Dynamo's graph, as it ran. `time` counts through checkpointed bodies too."""

    node: Node
    time: int
    has_gradients_on: bool
    arguments: dict[Node, Traced] = field(default_factory=dict)
    result: Traced | None = None
    assumed: list[torch.SymFloat] = field(default_factory=list)  # traced as their present values


@dataclass(frozen=True)
class Holder:
    """A node of Dynamo's graph whose tensor has some value once the call at `time` is done."""

    node: Node
    time: int
    requires_grad: bool


@dataclass(eq=False)
class Traced:
    """A node of the probe as it was traced, for a finder's draft may simplify or erase it.

    It is opaque if gradients may not pass through it as its maths would have them.
    """

    node: Node
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    owner: Call
    is_opaque: bool = False
    holders: list[Holder] = field(default_factory=list)


@dataclass
class Probe:
    graph: Graph
    doubt: str | None = None  # why no site of it may be fused
    inputs: dict[Node, Any] = field(default_factory=dict)  # fake values, by Dynamo's placeholders
    input_storages: set[int] = field(default_factory=set)  # of the whole graph, not of a body
    writes: dict[int, int] = field(default_factory=dict)  # by storage, the time of the last

    @property
    def opaque_nodes(self) -> set[Node]:
        return {x for x in self.graph.nodes if x.op == "call_function" and traced(x).is_opaque}

    def last_write(self, node: Node) -> int:
        """To the storage of a node of Dynamo's graph."""
        return max((self.writes.get(each, -1) for each in storages_of(node)), default=-1)

    def is_in_an_input(self, node: Node) -> bool:
        return not self.input_storages.isdisjoint(storages_of(node))


def traced(node: Node) -> Traced:
    return node.meta[TRACED]


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


def examples_of(node: Node) -> list[Tensor]:
    """The fake tensors that Dynamo got for a node, or their local ones if they are DTensors.

    They share storage as the real ones will.
    """
    return [dtensors.local(torch.func.debug_unwrap(x)) for x in tensors_in(example_of(node))]


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def storages_of(node: Node) -> set[int]:
    dense = [each for each in examples_of(node) if each.layout == torch.strided]
    return set(map(storage_id, dense))
