"""What the recogniser hands on: sites as plain data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.fx import Node

from fx_fusion._forms import tensors_of
from fx_fusion.patterns import nodes
from fx_fusion.patterns.sizes import Size
from fx_fusion.patterns.views import Op

Kind = Literal[
    "norm_rope", "norm_only", "rope_only", "modulate", "residual_norm", "linear_gelu", "near_miss"
]


@dataclass(frozen=True)
class Part:
    """One thing that a model's author would call a site. One launch can hold several."""

    kind: Kind
    node: Node
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Output:
    """`node` equals the form's result number `result` after the view ops `ops`."""

    node: Node
    result: int
    ops: tuple[Op, ...]
    keeps_strides: bool


@dataclass(eq=False)
class Site:
    """`form` holds `View`s. Fusing pays only if nothing else needs the nodes of `core`."""

    parts: list[Part]
    form: Any = None
    outputs: list[Output] = field(default_factory=list)
    core: frozenset[Node] = frozenset()
    declined: str | None = None

    @property
    def leaves(self) -> list[Node]:
        return list(dict.fromkeys(view.node for view in tensors_of(self.form)))

    @property
    def replaced(self) -> list[Node]:
        return [output.node for output in self.outputs]


def between(outputs: Iterable[Node], leaves: Iterable[Node]) -> set[Node]:
    """The outputs and the nodes that compute them from the leaves."""
    stops = set(leaves)
    first = min(stops)
    found = nodes.ancestors(
        outputs, lambda node: () if node in stops or node < first else node.all_input_nodes
    )
    inner: set[Node] = set()
    for node in sorted(set(found) - stops):
        if any(source in stops or source in inner for source in node.all_input_nodes):
            inner.add(node)
    return inner


def lost_rounding(rounded: Iterable[torch.dtype], *own: torch.dtype) -> str | None:
    """A reason to decline, if a rounding is coarser than the site's own tensors, or finer than
    the kernels' arithmetic."""
    for dtype in sorted(rounded, key=str):
        if dtype == torch.float64:
            return f"it is in {dtype}, and the kernels compute in float32"
        if not any(nodes.covers(dtype, each) for each in own):
            return f"it rounds to {dtype} on the way, which is narrower than its input and result"
    return None
