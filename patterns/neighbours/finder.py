"""What autograd leaves beside a kernel. Each would be a pass or a launch of its own.

Before                                      After
    g, sums = backward(...)                     g, sums, more = backward(..., stream)
    g = (g + stream).to(bfloat16)               weight, bias = sum_runs(sums, more)
    weight = sum_runs(sums)
    bias = g.reshape(-1, columns).sum(0)

One rule serves them all: the kernel's form is asked whether its end can take the neighbour.
"""

import operator
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.form import Field, Role, map_tensors
from fx_fusion._forms.gradient import Backward, SumRuns, gradients_of
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.calls import Call, calls_in
from fx_fusion.patterns.ends.sums import sum_of_rows
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Output, Site, Subject

_PARTS = {*nodes.RESHAPES, *nodes.SLICES, operator.getitem}


def find_sources(scan: Scan) -> Iterator[Site[Any]]:
    for call in calls_in(scan.graph).values():
        if isinstance(call.form, Backward):
            for number in call.form.streams.keys() & call.results.keys():
                _absorb_addend(call, number, scan.claimed)
            if (form := map_tensors(call.form, _before_round_trip)) != call.form:
                call.absorb("cast", form)
            yield from call.sites()


def find_sinks(scan: Scan) -> Iterator[Site[Any]]:
    calls, widened = calls_in(scan.graph), set[Node]()
    streams = {x for x, call in calls.items() if getattr(call.form, "streams", None)}
    for call in calls.values():
        is_backward = isinstance(call.form, Backward)
        # Only a kernel that has sums already takes its tokens in runs.
        has_sums = any(each.sums is not None for each in gradients_of(call.form))
        for number, result in call.results.items():
            if casts := _narrowing_casts(result):
                form = call.form.stored_as(number, nodes.dtype(casts[0]))
                shape = nodes.shape(result)
                call.absorb("cast", form, *(Output.reshaped(x, number, shape) for x in casts))
            elif is_backward and _is_better_wide(call, number, streams, widened):
                widened.add(result)
                call.absorb("wide_gradient", call.form.stored_as(number, torch.float32))
            elif has_sums and (total := sum_of_rows(result, call.form.token_dim)):
                output = Output.reshaped(total, len(call.form.numbers), nodes.shape(total))
                call.absorb("bias_sum", call.form.with_sums(number), output)
        yield from call.sites()


def find_totals(scan: Scan) -> Iterator[Site[SumRuns[View]]]:
    """All the sums of one kernel are finished in one launch, each in the dtype that is wanted."""
    by_kernel: dict[Node, list[tuple[Call, int]]] = defaultdict(list)
    for call in calls_in(scan.graph).values():
        for number in call.results if isinstance(call.form, SumRuns) else ():
            *_, kernel = nodes.origins(call.form.pieces[number].x.node, _PARTS)
            by_kernel[kernel].append((call, number))
    for totals in by_kernel.values():
        pieces, outputs, subjects = [], list[Output](), []
        for at, (call, number) in enumerate(totals):
            total = call.results[number]
            ends = (casts := _narrowing_casts(total)) or [total]
            pieces.append(replace(call.form.pieces[number], dtype=nodes.dtype(ends[0])))
            outputs += [Output.reshaped(end, at, nodes.shape(total)) for end in ends]
            subjects += [Subject.of("cast", cast) for cast in casts[:1]]
        if subjects or len({call for call, _ in totals}) > 1:
            yield Site(SumRuns(tuple(pieces)), tuple(outputs), tuple(subjects))


def _absorb_addend(call: Call, number: int, absorbed: set[Node]) -> None:
    """The addend must be in memory anyway, as a sum is that an earlier kernel has `absorbed`."""
    own = call.results[number]
    add = nodes.sole_reader(own)
    if not (add and add.target is aten.add.Tensor and argument(add, "alpha") == 1):
        return
    other = next((each for each in add.all_input_nodes if each is not own), None)
    if other and _is_like(other, own) and nodes.strides(add) == nodes.strides(own):
        *_, stored = nodes.origins(other, {*nodes.RESHAPES, aten.slice})
        is_ready = stored < call.node and (stored in absorbed or not nodes.is_elementwise(stored))
        if is_ready and (form := call.form.with_addend(number, View.whole(other))):
            call.absorb("gradient_sum", form, Output(add, number))
            absorbed.add(add)


def _before_round_trip(x: View, field: Field) -> View:
    """A sum that the model takes in float32 passes its gradient on through two exact casts."""
    if field.role is Role.INPUT and op(x.node) is prims.convert_element_type:
        wide = x.node.all_input_nodes[0]
        if _is_widening(wide) and _is_like(source := wide.all_input_nodes[0], x.node):
            return x if nodes.is_elementwise(source) else View.whole(source)
    return x


def _narrowing_casts(result: Node) -> list[Node]:
    """Its readers, if they are such casts to one dtype, and Inductor would store each by itself."""
    casts = nodes.consumers(result, lambda node: op(node) in nodes.RESHAPES)
    if not all(op(each) is prims.convert_element_type for each in casts):
        return []
    dtypes = {nodes.value(each).dtype for each in casts}
    if nodes.dtype(result) != torch.float32 or dtypes not in ({torch.bfloat16}, {torch.float16}):
        return []
    after = (user for cast in casts for user in nodes.consumers(cast, nodes.is_view))
    may_be_one = sum(not is_only_read(each) for each in casts) <= 1
    return casts if may_be_one and not any(map(nodes.is_elementwise, after)) else []


def _is_better_wide(call: Call, number: int, streams: Container[Node], wide: set[Node]) -> bool:
    """So that a stream's gradient is not rounded at each of a long row of sites.

    Where one op's rounded gradient is passed to a second, and from there only to a third, the
    second keeps it in float32. So does the op at which the stream's gradient starts. Inductor skips
    such a rounding too.
    """
    result = call.results[number]
    if number not in call.form.streams or nodes.dtype(result) == torch.float32:
        return False
    if addend := call.form.streams[number]:
        *steps, source = nodes.origins(addend.node, _PARTS)
        if source not in streams or nodes.dtype(addend.node).itemsize > 2 or wide & {*steps}:
            return False
    readers = nodes.consumers(result, lambda node: op(node) in _PARTS)
    others = [each for each in readers if each not in streams]
    return len(others) < len(readers) and all(map(_is_widening, others))


def _is_widening(node: Node) -> bool:
    return op(node) is prims.convert_element_type and nodes.dtype(node) == torch.float32


def _is_like(x: Node, own: Node) -> bool:
    """In its dtype and shape, with adjacent channels."""
    if not nodes.is_real(x) or (nodes.dtype(x), nodes.shape(x)) != (
        nodes.dtype(own),
        nodes.shape(own),
    ):
        return False
    return nodes.shape(x)[-1] == 1 or nodes.strides(x)[-1] == nodes.strides(own)[-1]
