"""A call of ours that only blends two tensors, as the source of the kernel that reads it."""

import operator
from typing import Any

from torch.fx import Node

from fx_fusion._forms.common import Blend, Source
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.trails import follow
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.ends.calls import form_of
from fx_fusion.patterns.graph.nodes import op
from fx_fusion.patterns.graph.sizes import quotient


def blend_at(x: Element, channel: Axis) -> tuple[Element, Source[Element]] | None:
    row = follow(x).exact[-1]
    if not (found := _as_source(row.node)):
        return None
    whole, blend = found[0], found[1].blend
    own, other = (Element(each.node, row.index) for each in (whole, blend.other))
    if views.memory_step(own, channel) != 1 or not views.is_viewable(own):
        raise Unproved("its channels are not adjacent, or it is no strided view")
    run = quotient(whole.shape[-1], blend.own_log.shape[-1])
    if not (isinstance(run, int) and row.index.step(channel) == 1 and channel.size % run == 0):
        raise Unproved("its rows are not whole runs")
    first_run, offset = row.index.substitute(channel, Index()).divide(run)
    runs = first_run + Index.of(channel.in_runs(run))
    own_log, other_log = (Element(each.node, runs) for each in (blend.own_log, blend.other_log))
    if offset != Index() or not views.is_viewable(own_log):
        raise Unproved("its rows begin within a run")
    return own, Source(blend=Blend(other, own_log, other_log))


def _as_source(node: Node) -> Any:
    form = form_of(node.all_input_nodes[0]) if op(node) is operator.getitem else None
    return form.as_source() if form else None
