"""The variance and the mean of each image's groups of channels, as in a GroupNorm."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.form import Form
from fx_fusion._fusions.window.form import Pixels
from fx_fusion._torch.graphs import argument
from fx_fusion._torch.lowering import keeps_layout
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.trails import Step, in_place
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.convolutions.layers import convolutions
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import Size, quotient
from fx_fusion.patterns.norm.statistics import trailing_width
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject, lost_rounding
from fx_fusion.patterns.window.chains import Chains, other_readers
from fx_fusion.patterns.window.grid import Grid

VARIANCE, MEAN, KEPT = range(3)  # a site's results


@dataclass(frozen=True)
class Variance(Form, stored=False):
    pixels: Pixels[View]
    groups: int
    correction: float


def find_moments(scan: Scan) -> Iterator[Site[Variance] | Declined]:
    if not convolutions(scan):
        return
    stored = set(filter(keeps_layout, scan.graph.nodes))
    for call in scan.graph.nodes:
        if call.target in (aten.var_mean.correction, aten.var.correction) and (
            grouped := _grouped(call)
        ):
            subject = Subject.of("group_moments", grouped[0])
            try:
                yield _site(call, *grouped, subject, stored)
            except Unproved as obstacle:
                yield Declined.for_all([obstacle], subject)


def _grouped(call: Node) -> tuple[Node, int] | None:
    """The batch of pictures that it reduces, and the groups of each."""
    x, dims = argument(call, "self"), argument(call, "dim")
    if not dims or not nodes.is_real(x) or (width := trailing_width(x, dims)) in (None, 0):
        return None
    for step in reversed(in_place(Step(Element.whole(x)))):
        images, channels, *area = (*nodes.shape(step.node), None, None)
        if len(area) - 2 in (2, 3) and isinstance(channels, int) and images != 0:
            groups = quotient(quotient(nodes.numel(x), width), images)
            if isinstance(groups, int) and groups and channels % groups == 0:
                return step.node, groups
    return None


def _site(call: Node, x: Node, groups: int, subject: Subject, stored: set[Node]) -> Site[Variance]:
    reduced, correction = argument(call, "self"), argument(call, "correction")
    correction = 1 if correction is None else correction
    if type(correction) not in (int, float) or correction not in (0, 1):
        raise Limit("its correction is neither 0 nor 1")
    grid = Grid.of(x)
    chains = Chains(grid, nodes.dtype(x), stored)
    source = chains.source(Step(Element(reduced, grid.index)))
    if reason := lost_rounding(source.x.rounded, nodes.dtype(source.x.node)):
        raise Limit(reason)
    pixels = chains.pixels(source, other_readers(source.total.node, {call}))
    outputs = [_output(node, result, (grid.shape[0], groups, 1)) for node, result in _results(call)]
    if pixels.kept:
        outputs.insert(0, chains.kept(source, KEPT))
    if pixels.kept or not chains.has_rows(source.x.element):
        stored.add(source.total.node)
    form = Variance(chains.views(pixels), groups, correction)
    return Site(form, tuple(outputs), (subject,), frozenset({call}))


def _output(node: Node, result: int, shape: tuple[Size, ...]) -> Output:
    output, dtype = Output.reshaped(node, result, shape), nodes.dtype(node)
    cast = [(prims.convert_element_type.default, (dtype,))] * (dtype != torch.float32)
    return replace(output, ops=(*output.ops, *cast))


def _results(call: Node) -> Iterator[tuple[Node, int]]:
    if op(call) is aten.var_mean:
        parts: Any = (user for user in call.users if op(user) is operator.getitem)
        yield from ((part, part.args[1]) for part in parts)
        return
    yield call, VARIANCE
    x = argument(call, "self")
    for mean in (user for user in x.users if user.target is aten.mean.dim):
        dims = argument(mean, "dim")
        is_alike = dims and trailing_width(x, dims) == trailing_width(x, argument(call, "dim"))
        # An infinite mean becomes NaN here, as the variance beside it is.
        readers = nodes.consumers(mean, nodes.is_view)
        if is_alike and all(op(each) is aten.sub for each in readers):
            yield mean, MEAN
