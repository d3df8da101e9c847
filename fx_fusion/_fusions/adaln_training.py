"""What can be done for a residual stream only once autograd has run."""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_fusion._forms import Addend, Choice, Coefficient, Rows, RowsBackward
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.calls import form_of, number_of, result_of, set_form
from fx_fusion._library.adaln import functional as forward
from fx_fusion._library.backward.adaln import functional as backward
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph._torch import argument
from fx_fusion.patterns.graph.nodes import aten, op, prims

_VIEWS = {*nodes.RESHAPES, aten.slice}
_CAST = prims.convert_element_type.default


def add_sums_again(graph: Graph) -> None:
    """The one later reader of a 16-bit sum adds its parts again, as it does in inference.

    The op returns the sum so that the sum's gradient reaches its backward. If the stream went on
    from that result, its roundings would add up over the model's depth.
    """
    build = Builder(graph)
    first_write = nodes.first_write(graph)
    for call in graph.find_nodes(op="call_function", target=forward):
        form, total = form_of(call), result_of(call, 0)
        if not (total and form.residual_dtype and _is_two_parts(form.pieces, total)):
            continue
        later = [x for x in _ends(total) if x.op != "output" and x.target is not backward]
        if len(later) != 1 or later[0] > first_write:
            continue
        if later[0].target is forward:
            _continue_from(form.pieces[0], total, later[0])
        elif nodes.is_elementwise(later[0]):
            _add_for(form.pieces[0], total, later[0], build)
        if call.users and not any(number_of(result) == 0 for result in call.users):
            for result in list(call.users):
                result.update_arg(1, number_of(result) - 1)
            set_form(call, replace(form, residual_dtype=None))


def absorb_gradient_sums(graph: Graph) -> None:
    """A stream's gradient is added to its norm's in the kernel, which spares a pass."""
    for call in graph.find_nodes(op="call_function", target=backward):
        form = form_of(call)
        set_form(call, replace(form, pieces=tuple(_absorbing(call, x) for x in form.pieces)))


def widen_gradients(graph: Graph) -> None:
    """So that the stream's gradient is not rounded at each of a long row of sites.

    Where one op's rounded gradient is passed to a second, and from there only to a third, the
    second keeps it in float32. So does the op at which the stream's gradient starts. Inductor skips
    such a rounding too.
    """
    calls = graph.find_nodes(op="call_function", target=backward)
    for call in calls:
        form = form_of(call)
        set_form(call, replace(form, pieces=tuple(map(_before_round_trip, form.pieces))))
        nodes.erase_unused(piece.passed for piece in form.pieces if piece.passed)
    for call in calls:
        form = form_of(call)
        set_form(call, replace(form, pieces=tuple(_widened(call, x) for x in form.pieces)))


def _is_two_parts(pieces: tuple[Rows[Node], ...], total: Node) -> bool:
    """Whether the sum is `base + gates · x`, all in 16 bits."""
    piece, *others = pieces
    own = piece.residual
    if others or piece.source or not own or own.norm or own.limit is not None or own.earlier:
        return False
    return all(nodes.dtype(each).itemsize == 2 for each in (piece.x, own.base, total))


def _passes_on(node: Node) -> bool:
    return nodes.is_view(node) or op(node) in nodes.COPIES


def _ends(node: Node) -> list[Node]:
    return nodes.consumers(node, _passes_on)


def _add_for(piece: Rows[Node], total: Node, reader: Node, build: Builder) -> None:
    """A view that the backward saves too must stay one of `total`, or Inductor would store it."""
    own = [x for x in total.users if x is reader or (_passes_on(x) and _ends(x) == [reader])]
    if own:
        build.anchor = build.origin = min(own)
        again = _sum_of(piece, nodes.dtype(total), build)
        if _lie_alike(again, total):
            total.replace_all_uses_with(again, own.__contains__)
        nodes.erase_unused([again, total])


def _sum_of(piece: Any, dtype: torch.dtype, build: Builder) -> Node:
    add = functools.partial(build.call, aten.add.Tensor)

    def wide(term: Node | Choice[Node]) -> Node:
        if isinstance(term, Choice):
            return build.call(aten.where.self, term.mask, wide(term.chosen), wide(term.otherwise))
        return (
            term if nodes.dtype(term) == torch.float32 else build.call(_CAST, term, torch.float32)
        )

    def gated(x: Node, gate: Coefficient[Node]) -> Node:
        value = functools.reduce(add, map(wide, gate.terms))
        value = add(value, gate.constant) if gate.constant else value
        value = build.call(aten.tanh.default, value) if gate.tanh else value
        return build.call(aten.mul.Tensor, x, value)

    branch = functools.reduce(gated, piece.residual.gates, wide(piece.x))
    return build.call(_CAST, add(branch, wide(piece.residual.base)), dtype)


def _continue_from(before: Any, total: Node, call: Node) -> None:
    """If `total` is the base of the op `call`, that op reads its parts instead."""
    form = form_of(call)
    piece, *others = form.pieces
    own = piece.residual
    if others or not own or total not in nodes.origins(own.base, nodes.RESHAPES):
        return
    if nodes.shape(total) == nodes.shape(piece.x):
        earlier = (Addend(before.x, before.residual.gates), *own.earlier)
        residual = replace(own, base=before.residual.base, earlier=earlier)
        set_form(call, replace(form, pieces=(replace(piece, residual=residual),)))
        nodes.erase_unused([own.base])


def _absorbing(call: Node, piece: RowsBackward[Node]) -> RowsBackward[Node]:
    """With a branch, what is passed would reach that too."""
    if piece.passed or piece.branch or not piece.total_gradient:
        return piece
    own = result_of(call, piece.total_gradient.result)
    add = own and nodes.sole_reader(own)
    if not (own and add and add.target is aten.add.Tensor and argument(add, "alpha") == 1):
        return piece
    other = next((each for each in add.all_input_nodes if each is not own), None)
    if not (other and _is_like(other, own) and _lie_alike(add, own)):
        return piece
    *views, stored = nodes.origins(other, _VIEWS)
    needs = {stored, *(each for view in views for each in view.all_input_nodes)} - {*views}
    if nodes.is_elementwise(stored) or max(needs) >= call:
        return piece
    for view in reversed(views):
        if view > call:
            call.prepend(view)
    add.replace_all_uses_with(own)
    call.graph.erase_node(add)
    return replace(piece, passed=other)


def _before_round_trip(piece: RowsBackward[Node]) -> RowsBackward[Node]:
    """A sum that the model takes in float32 passes its gradient on through two exact casts."""
    passed = piece.passed
    if passed and passed.target is _CAST and _is_widening(wide := passed.all_input_nodes[0]):
        source = wide.all_input_nodes[0]
        if _is_like(source, passed) and not nodes.is_elementwise(source):
            return replace(piece, passed=source)
    return piece


def _is_widening(node: Node) -> bool:
    return node.target is _CAST and nodes.dtype(node) == torch.float32


def _widened(call: Node, piece: RowsBackward[Node]) -> RowsBackward[Node]:
    asked = piece.total_gradient
    own = asked and result_of(call, asked.result)
    if not (asked and own) or (piece.passed and not _is_rounded_by_a_site(piece.passed)):
        return piece
    readers = nodes.consumers(own, nodes.is_view)
    others = [each for each in readers if each.target is not backward]
    if len(others) < len(readers) and all(map(_is_widening, others)):
        return replace(piece, total_gradient=replace(asked, dtype=torch.float32))
    return piece


def _is_rounded_by_a_site(gradient: Node) -> bool:
    *_, source = nodes.origins(gradient, {*_VIEWS, *nodes.SLICES, operator.getitem})
    return source.target is backward and nodes.dtype(gradient).itemsize == 2


def _is_like(x: Node, own: Node) -> bool:
    """In its dtype and shape, with adjacent channels."""
    if not nodes.is_real(x) or nodes.dtype(x) != nodes.dtype(own):
        return False
    if nodes.shape(x) != nodes.shape(own):
        return False
    return nodes.shape(x)[-1] == 1 or nodes.strides(x)[-1] == nodes.strides(own)[-1]


def _lie_alike(x: Node, own: Node) -> bool:
    return nodes.shape(x) == nodes.shape(own) and nodes.strides(x) == nodes.strides(own)
