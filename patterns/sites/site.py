"""What a finder hands on: sites as plain data."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.fx import Graph, Node

from fx_fusion._forms.form import ACTIVATION_DTYPES, tensors_of
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.algebra.views import Op, Recipe, is_row_major
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import Size

F = TypeVar("F", covariant=True)


@dataclass(frozen=True)
class Subject:
    """What a model's author would call a site, and a row of the report. A site may have several."""

    kind: str
    node: Node
    shape: tuple[Size, ...]
    is_optional: bool = False  # whether `config.strict` lets it be declined for any reason

    @staticmethod
    def of(kind: str, node: Node) -> Subject:
        return Subject(kind, node, nodes.shape(node))


@dataclass(frozen=True)
class Output:
    """`node` equals the site's result number `result` after the view ops `ops`.

    With `readers`, only those users of `node` are to read the result. With `is_copied`, they read
    a copy that has the strides of `node`, which Inductor makes only for one that needs them.
    """

    node: Node
    result: int
    ops: tuple[Op, ...] = ()
    keeps_strides: bool = True
    readers: tuple[Node, ...] = ()
    is_copied: bool = False

    @staticmethod
    def reshaped(node: Node, result: int, shape: Sequence[Size]) -> Output:
        """For a result that has `shape`, and is dense and row-major."""
        recipe = Recipe(shape)
        recipe.reshape(nodes.shape(node))
        return Output(node, result, tuple(recipe.ops), is_row_major(node))


@dataclass(frozen=True, eq=False)
class Site(Generic[F]):
    """`form` holds `View`s. Fusing pays only if nothing else needs the nodes of `core`."""

    form: F
    outputs: tuple[Output, ...]
    subjects: tuple[Subject, ...]
    core: frozenset[Node] = frozenset()
    is_second_result: bool = False  # of a subject that another site has, and reports

    @functools.cached_property
    def leaves(self) -> list[Node]:
        return list(dict.fromkeys(view.node for view in tensors_of(self.form)))

    @property
    def replaced(self) -> list[Node]:
        return [output.node for output in self.outputs]

    @property
    def view_ops(self) -> list[Op]:
        """All that lead to its operands, and from its results."""
        return [op for each in (*tensors_of(self.form), *self.outputs) for op in each.ops]

    @property
    def kinds(self) -> set[str]:
        return {subject.kind for subject in self.subjects}

    def unless(self, reason: str | None) -> Site[F] | Declined:
        subjects = () if self.is_second_result else self.subjects
        return Declined(subjects, reason, tuple(self.replaced)) if reason else self


@dataclass(frozen=True, eq=False)
class Declined:
    """Left to Inductor. `replaced` is empty if no whole site was found around the subjects."""

    subjects: tuple[Subject, ...]
    reason: str
    replaced: tuple[Node, ...] = ()

    @staticmethod
    def for_all(obstacles: Sequence[Unproved], subject: Subject) -> Declined:
        limits = [str(each) for each in obstacles if isinstance(each, Limit)]
        reason = limits[-1] if limits else "its layout is not one of rows and adjacent channels"
        return Declined((subject,), reason)


def left_to_inductor(graph: Graph, sites: Iterable[Site[Any]]) -> set[Node]:
    """What Inductor would still compute, were these sites fused."""
    leaves = {node: site.leaves for site in sites for node in site.replaced}
    return nodes.needed(graph, leaves) - leaves.keys()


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


def why_not_in(dtype: torch.dtype) -> str | None:
    is_known = dtype in ACTIVATION_DTYPES
    return None if is_known else f"it is in {dtype}, and the kernels compute in float32"


def lost_rounding(rounded: Iterable[torch.dtype], *own: torch.dtype) -> str | None:
    """A reason to decline, if a rounding is coarser than the site's own tensors, or finer than
    the kernels' arithmetic."""
    for dtype in sorted(rounded, key=str):
        if dtype == torch.float64:
            return why_not_in(dtype)
        if not any(nodes.covers(dtype, each) for each in own):
            return f"it rounds to {dtype} on the way, which is narrower than its input and result"
    return None
