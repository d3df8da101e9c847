"""What the fusions have in common whose op is one of our kernels, and takes a form."""

import abc
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Node

from fx_fusion._ends.runs import length_for
from fx_fusion._forms import codec
from fx_fusion._forms.form import Field, Role, map_tensors, tensors_of
from fx_fusion._forms.gradient import Runs, SumRuns
from fx_fusion._forms.sink import BYTE_SCALE_DTYPES, CODE_DTYPES
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, F, Fusion
from fx_fusion._library.family import OP_OF_FORM
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.sizes import Size, as_size, product, quotient
from fx_fusion.patterns.sites.site import Site, between, why_not_in
from fx_fusion.patterns.sites.widths import width_symbols

_OF_SOURCES_AND_SINKS = (torch.int32, *CODE_DTYPES, *BYTE_SCALE_DTYPES)
FED_BY_ELEMENTWISE = "Inductor fuses it into the elementwise op before it, which is faster"


class KernelFusion(Fusion[F]):
    widest_row: ClassVar[int] = 16384

    @abc.abstractmethod
    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        """A call for `doctor`, on tensors from `draw(*shape)`."""

    @abc.abstractmethod
    def row_width(self, form: F) -> int:
        """The most channels that one block has to hold."""

    def why_not(self, site: Site[F]) -> str | None:
        inputs = (view.node for view in tensors_of(site.form, Role.INPUT))
        for dtype in map(nodes.dtype, (*inputs, *site.replaced)):
            if dtype not in _OF_SOURCES_AND_SINKS and (reason := why_not_in(dtype)):
                return reason
        if (width := self.row_width(site.form)) > self.widest_row:
            return f"its rows have {width} channels, and the limit is {self.widest_row}"
        return None

    def widths(self, site: Site[F]) -> Iterable[Size]:
        return width_symbols(site)

    def emit(self, sites: Sequence[Site[F]], build: Builder) -> list[Node]:
        return self.call(sites[0].form, build)

    def call(self, form: Any, build: Builder) -> list[Node]:
        def node_of(view: View, field: Field) -> Node:
            is_large = field.role in (Role.INPUT, Role.STREAM)
            return self.rows(view, build) if is_large else build.tensor(view)

        return launch(map_tensors(form, node_of), build)

    def rows(self, view: View, build: Builder) -> Node:
        """An activation, with adjacent channels."""
        node = build.tensor(view)
        if view.shape and view.shape[-1] != 1 and as_size(nodes.value(node).stride(-1)) != 1:
            return build.shared(aten.clone.default, node, memory_format=torch.contiguous_format)
        return node


class EndsFusion(Fusion[Any]):
    """Calls the kernel that takes a site's form, with its operands just as they lie.

    An output that is a sum gets the total of the kernel's partial sums.
    """

    def emit(self, sites: Sequence[Site[Any]], build: Builder) -> list[Node]:
        (site,) = sites
        form = map_tensors(site.form, lambda view, _: build.tensor(view))
        totals = [each for each in site.outputs if nodes.op(each.node) is aten.sum]
        if totals and form.run == 1:  # a call that has sums already keeps its longer runs
            gradients = [nodes.value(next(tensors_of(x, Role.INPUT))) for x in form.pieces]
            form = replace(form, run=length_for(gradients, form.token_dim))
        results = launch(form, build)
        for each in totals:
            results[each.result] = _total(results[each.result], each.node, form.token_dim, build)
        return results


def launch(form: Any, build: Builder) -> list[Node]:
    """Calls the op that takes this form of nodes, and gives its results."""
    call = build.call(OP_OF_FORM[type(form)], *codec.arguments(form))
    return [build.call(operator.getitem, call, at) for at in range(len(nodes.value(call)))]


def _total(sums: Node, like: Node, token_dim: int, build: Builder) -> Node:
    columns = product(nodes.shape(sums)[token_dim + 1 :])
    runs = build.call(
        aten.reshape.default, sums, (quotient(nodes.numel(like), columns), -1, columns)
    )
    (total,) = launch(SumRuns((Runs(runs, nodes.dtype(like)),)), build)
    return build.call(aten.reshape.default, total, nodes.shape(like))


def stores_its_inputs(site: Site[Any], context: Context) -> bool:
    """Whether each input is elementwise work that only an opaque op would force into memory."""
    inner = between(site.replaced, site.leaves)
    return all(
        nodes.is_elementwise(x) and x not in context.stored and inner.issuperset(nodes.readers(x))
        for x in (view.node for view in tensors_of(site.form, Role.INPUT))
    )
