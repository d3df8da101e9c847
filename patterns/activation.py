"""The quantisers that no norm has taken on, each with the activation in front of it.

Before                                              After
    h = cat([attention, gelu(hidden)], -1)              codes, s = activation([attention, hidden])
    s = h.abs().amax(-1, keepdim=True) / 448
    codes = (h / s).clamp(-448, 448).to(float8)
"""

from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from fx_fusion._forms.form import Role, tensors_of
from fx_fusion._forms.sink import GROUPS
from fx_fusion._fusions.activation.form import Activation, Columns
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, rows_of_width
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.pieces import Range, in_pieces
from fx_fusion.patterns.algebra.trails import Step, follow, same_values
from fx_fusion.patterns.algebra.unproved import Limit, Unproved, give_up, trying
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.drain import Drain
from fx_fusion.patterns.ends.drains import are_taken, find_drains
from fx_fusion.patterns.ends.functions import function_at
from fx_fusion.patterns.ends.read_scales import WIDEST_ROW
from fx_fusion.patterns.ends.roundings import dtype_in_eager
from fx_fusion.patterns.ends.sources import source_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, lost_rounding

_Found = Site[Activation[View]] | Declined


def find_activations(scan: Scan) -> Iterator[_Found]:
    for drain in scan.once(find_drains):
        if isinstance(drain, Declined):
            yield drain
        elif drain.targets[-1].node not in scan.claimed:
            try:
                yield _site(drain, scan)
            except Unproved as obstacle:
                give_up("quantiser of rows", drain.value, obstacle)
                yield replace(
                    Declined.for_all([obstacle], drain.subjects[0]), subjects=drain.subjects
                )


def _site(drain: Drain, scan: Scan) -> _Found:
    value, axes = drain.value, _frame(drain)
    calls: set[Node] = set()
    # A reshape or copy on the way may have the adjacent channels that the value itself lacks.
    alike = (n for n in drain.inner if nodes.is_real(n) and nodes.dtype(n) == nodes.dtype(value))
    read = max([value, *(node for node in alike if same_values(node) is value)])

    def describe(span: Range) -> Columns[View]:
        x, operands = Element(read, span.index), Operands(nodes.dtype(value), span.axes[-1])
        if value not in scan.claimed:  # by a site that stores it
            span.cut_where(follow(x))
            if columns := _function(x, span, operands, calls):
                return columns
        x = operands.activation(x, span.axes)
        x, source = (x, None) if value in scan.claimed else source_at(x, operands)
        return _as_views(Columns(x, source=source), span)

    pieces = tuple(piece for _, piece in in_pieces(axes, axes[-1:], describe).pieces)
    is_stored = len(pieces) == 1 and pieces[0] == Columns(pieces[0].x)
    keep = bool(drain.codes) and not is_stored and not drain.is_only_reader_of(value)
    sink = drain.sink(axes, [piece.x.shape[-1] for piece in pieces], keep=keep)
    dtype = nodes.dtype(value) if keep or is_stored else dtype_in_eager(value)
    form = Activation(pieces, dtype, sink)
    kept = [Output.reshaped(value, 0, [axis.size for axis in axes])] * keep
    outputs = (*kept, *drain.outputs(form.outputs, 0, axes))
    if are_taken(scan):
        scan.claimed.update(calls, [value] * keep)
    return Site(form, outputs, drain.subjects, drain.core | calls)


def _frame(drain: Drain) -> tuple[Axis, ...]:
    """Rows that are as wide as the run, or else as the widest last dimension that holds runs."""
    shaped = (drain.value, *(node for node in drain.inner if nodes.is_tensor(node)))
    count, run = nodes.numel(drain.value), drain.run or 1
    lasts = [
        nodes.shape(node)[-1] for node in shaped if nodes.shape(node) and nodes.numel(node) == count
    ]
    widths = [each for each in lasts if isinstance(each, int) and each % run == 0]
    if swizzled := [target.columns * run for target in drain.targets if target.columns]:
        widths = swizzled
    elif drain.codes and drain.codes.nibbles:  # which are packed as one long row
        widths = [each for each in widths if each <= WIDEST_ROW and each != count] or widths
    if drain.run and (run not in GROUPS or not widths or max(widths) > WIDEST_ROW):
        widths = [run]
    if not widths:
        raise Limit("its width is symbolic, and a kernel is built for one width")
    return rows_of_width(nodes.shape(drain.value), max(widths))


def _function(
    x: Element, span: Range, operands: Operands, calls: set[Node]
) -> Columns[View] | None:
    match = function_at(Step(x))
    if match is None or lost_rounding(match.rounded, nodes.dtype(match.x.node), operands.dtype):
        return None
    with trying("activation of rows", match.call):
        x, source = source_at(operands.activation(match.x, span.axes), operands)
        other, other_source = None, None
        if match.other:
            other, other_source = source_at(operands.activation(match.other, span.axes), operands)
        columns = _as_views(Columns(x, match.function, other, source, other_source), span)
        calls.add(match.call)
        return columns
    return None


def _as_views(columns: Columns[Element], span: Range) -> Columns[View]:
    for x in tensors_of(columns, Role.INPUT, Role.STREAM):
        step = 1 if span.axes[-1].size == 1 else views.memory_step(x, span.axes[-1])
        if step is None:
            raise Limit("its rows span several dimensions, and cannot be followed into memory")
        if step != 1:
            raise Limit("its channels are not adjacent, and Inductor quantises as it transposes")
    return views.of_form(columns, span.axes)
