"""In training, the one later reader of a 16-bit sum adds its parts again, as it does in inference.

The op returns the sum so that the sum's gradient reaches its backward. If the stream went on from
that result, its roundings would add up over the model's depth.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Node

from fx_fusion._forms.gradient import Backward
from fx_fusion._fusions.adaln.form import AdaLN, Addend, Rows
from fx_fusion.patterns.algebra.views import View, is_row_major
from fx_fusion.patterns.ends.calls import Call, calls_in
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject


def find_sums_again(scan: Scan) -> Iterator[Site[Any]]:
    calls = calls_in(scan.graph)
    backward = {x for x, call in calls.items() if isinstance(call.form, Backward)}
    forward = {x: call for x, call in calls.items() if isinstance(call.form, AdaLN)}
    for call in forward.values():
        total = call.results.get(0)
        ends = _ends(total) if total and _is_two_parts(call.form, total) else []
        later = [x for x in ends if x.op != "output" and x not in backward]
        if total and len(later) == 1:
            piece, reader = call.form.pieces[0], later[0]
            if reader in forward:
                is_added = _continue_from(piece, total, forward[reader])
            else:
                sites = _added_for(piece, total, reader)
                is_added = bool(sites)
                yield from sites
            if is_added and ends == later and len(call.results) > 1:
                call.drop_first_result(replace(call.form, residual_dtype=None))
        yield from call.sites()


def _added_for(piece: Rows[View], total: Node, reader: Node) -> list[Site[Rows[View]]]:
    """A view that the backward saves too must stay one of `total`, or Inductor would store it."""
    own = [x for x in total.users if x is reader or (_passes_on(x) and _ends(x) == [reader])]
    output = Output(total, 0, (), is_row_major(piece.x.node) and is_row_major(total), tuple(own))
    site = Site(replace(piece, modulations=()), (output,), (Subject.of("sum_again", total),))
    return [site] if own and nodes.is_elementwise(reader) else []


def _is_two_parts(form: AdaLN[View], total: Node) -> bool:
    """Whether the first result is `base + gates · x`, all in 16 bits."""
    piece, *others = form.pieces
    own = piece.residual
    if others or piece.source or not own or own.norm or own.limit is not None or own.earlier:
        return False
    parts = piece.x.node, own.base.node, total
    return bool(form.residual_dtype) and all(nodes.dtype(each).itemsize == 2 for each in parts)


def _passes_on(node: Node) -> bool:
    return nodes.is_view(node) or nodes.op(node) in nodes.COPIES


def _ends(node: Node) -> list[Node]:
    return nodes.consumers(node, _passes_on)


def _continue_from(before: Rows[View], total: Node, call: Call) -> bool:
    """If `total` is the base of the op `call`, that op reads its parts instead."""
    piece, *others = call.form.pieces
    own = piece.residual
    if others or not own or not before.residual or nodes.shape(total) != piece.x.shape:
        return False
    if total not in nodes.origins(own.base.node, nodes.RESHAPES):
        return False
    earlier = (Addend(before.x, before.residual.gates), *own.earlier)
    residual = replace(own, base=before.residual.base, earlier=earlier)
    call.absorb("sum_again", replace(call.form, pieces=(replace(piece, residual=residual),)))
    return True
