"""What follows a result, and could be its producer's sink."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from fx_fusion._forms.form import map_tensors
from fx_fusion._forms.sink import GROUPS, Codes, Scale, Sink, Stored
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.unproved import Limit
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, product, quotient
from fx_fusion.patterns.sites.site import Output, Subject


@dataclass(frozen=True)
class Target:
    """A node that one of the sink's results stands for. A scale has its place in `scales`."""

    node: Node
    scale: int | None = None
    reducer: Any = None  # the op that takes it from the results of several rows
    columns: int | None = None  # if it is swizzled, the scales in a row


@dataclass(frozen=True, eq=False)
class Drain:
    """Quantisers of `value`, for a producer whose result holds its elements in the same order.

    `run` values in a row share a maximum. With None, the whole row does, however wide it is.
    """

    value: Node
    run: int | None
    codes: Codes[Any] | None  # `given` is a function from the value's index to an element
    scales: tuple[Scale[View], ...]
    targets: tuple[Target, ...]
    subjects: tuple[Subject, ...]
    inner: frozenset[Node]  # from the value to the targets
    core: frozenset[Node]

    def is_only_reader_of(self, node: Node) -> bool:
        readers = nodes.consumers(node, lambda each: each in self.inner and op(each) in nodes.MOVES)
        return self.inner.issuperset(readers)

    def sink(self, axes: Sequence[Axis], widths: Sequence[Size], *, keep: bool) -> Sink[View]:
        """For a result with these axes, whose rows are pieces of these widths."""
        group = None if self.run in (None, axes[-1].size) else self.run
        if group and (group not in GROUPS or any(width % group for width in widths)):
            raise Limit(f"it has a scale for each {group} values, which is no row and no group")
        if any(each.columns not in (None, self._groups(axes[-1].size)) for each in self.targets):
            raise Limit("its scales are swizzled for rows of another width")
        if self.codes and any(width % self.codes.in_a_byte for width in widths):
            raise Limit("two of its 4-bit codes in one byte belong to different rows")
        rows = product(axis.size for axis in axes[:-1])
        if any(
            each.reducer and not quotient(rows, nodes.numel(each.node)) for each in self.targets
        ):
            raise Limit("it has a scale for each run of values, and a run is no whole rows")
        codes = map_tensors(
            self.codes,
            lambda each, _: views.view(each(Index.over(axes)), axes) if callable(each) else each,
        )
        return Sink(codes, self.scales, group, keep)

    def outputs(self, results: Sequence[Stored], value: int, axes: Sequence[Axis]) -> list[Output]:
        """`results` are those of the op, whose value of this number has the sink."""
        *rows, width = (axis.size for axis in axes)
        found = []
        for target in self.targets:
            if target.scale is None:
                assert self.codes
                stored = Stored("codes", self.codes.stored_dtype, value)
                shape = *rows, width // self.codes.in_a_byte
            else:
                stored = Stored("scale", self.scales[target.scale].dtype, value, target.scale)
                shape = (
                    (nodes.numel(target.node),) if target.columns else (*rows, self._groups(width))
                )
            output = Output.reshaped(target.node, results.index(stored), shape)
            if (dtype := nodes.dtype(target.node)) != stored.dtype:
                output = replace(output, ops=(*output.ops, (aten.view.dtype, (dtype,))))
            found.append(
                _reduced(output, product(rows), target.reducer) if target.reducer else output
            )
        return found

    def _groups(self, width: Size) -> Size:
        return width // (self.run or width)


def _reduced(output: Output, rows: Size, reducer: Any) -> Output:
    """Inductor reduces the rows' scales, in a small kernel of its own."""
    shape, count = nodes.shape(output.node), nodes.numel(output.node)
    ops = (
        (aten.reshape.default, ((count, quotient(rows, count)),)),
        (reducer, ((1,),)),
        (aten.reshape.default, (shape,)),
    )
    return replace(output, ops=ops)
