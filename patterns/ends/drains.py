"""Quantisers as drains: once for all the layers that quantise one tensor alike."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._forms.form import tensors_of
from fx_fusion._forms.sink import CODE_DTYPES, Operation, Scale
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.trails import Step, in_place
from fx_fusion.patterns.algebra.unproved import Limit, Unproved, give_up
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.drain import Drain, Target
from fx_fusion.patterns.ends.formulas import whole_peaks
from fx_fusion.patterns.ends.nibbles import may_pack
from fx_fusion.patterns.ends.quantisers import Given, Quantiser, quantiser_at, to_a_peak
from fx_fusion.patterns.ends.read_scales import scales_of, spans_rows
from fx_fusion.patterns.ends.scales import Peak
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Subject, between


def are_taken(scan: Scan) -> bool:
    """Whether kernels are to quantise at all. Codes have no gradient."""
    return "quantise" not in scan.off and not scan.precedes_autograd


def drains_by_value(scan: Scan) -> dict[Node, Drain]:
    """What a finder may take on as a sink: by its value, and by what that is a rounding of."""
    found: dict[Node, Drain] = {}
    for drain in scan.once(find_drains) if are_taken(scan) else ():
        if isinstance(drain, Drain) and not nodes.depends(_numbers(drain), [drain.value]):
            for step in in_place(Step(Element.whole(drain.value))):
                found.setdefault(step.node, drain)
    return found


def find_drains(graph: Graph) -> list[Drain | Declined]:
    """A maximum over many rows takes two: the rows' maxima, then a quantiser with that scale."""
    found: list[Drain | Declined] = []
    alike: dict[Any, list[Quantiser]] = defaultdict(list)
    for cast in filter(_may_be_codes, graph.nodes):
        try:
            each = quantiser_at(cast)
        except Unproved as obstacle:
            give_up("quantiser", cast, obstacle)
            found += [_declined([cast], str(obstacle))] if isinstance(obstacle, Limit) else []
        else:
            key = each.value, each.codes, each.peak and each.peak.width
            is_shared = not alike[key] or is_only_read(cast)
            alike[key if is_shared else cast].append(each)
    for group in alike.values():
        first = group[0]
        if first.peak and spans_rows(first.peak):
            found += _two_passes(group)
        else:
            drain = _drain(group, first.peak.width if first.peak else None, *scales_of(group))
            found += _behind_its_maxima(drain, found) if isinstance(drain, Drain) else [drain]
    return found


def _may_be_codes(node: Node) -> bool:
    if not (nodes.is_tensor(node) and all(nodes.shape(node) or [0])):
        return False
    if op(node) is not prims.convert_element_type or nodes.dtype(node) not in CODE_DTYPES:
        return may_pack(node)
    is_a_scale = nodes.is_real(node.args[0]) and to_a_peak(Element.whole(node))[1]
    return nodes.is_real(node.args[0]) and not is_a_scale


def _numbers(drain: Drain) -> list[Node]:
    """The tensors that its factor is computed with."""
    return sorted({view.node for view in tensors_of(drain.codes.steps if drain.codes else ())})


def _behind_its_maxima(drain: Drain, earlier: Sequence[Drain | Declined]) -> list[Drain]:
    """Block scales may read the largest magnitude of the whole tensor, which is a pass before."""
    found = []
    for number in _numbers(drain):
        drain = replace(drain, core=drain.core - between([number], [drain.value]))
        if not (peaks := whole_peaks(number)):
            continue
        ends = [peak.element.node for peak in peaks]
        scales = tuple(dict.fromkeys(Scale[View]((), nodes.dtype(end)) for end in ends))
        places = (scales.index(Scale((), nodes.dtype(end))) for end in ends)
        targets = tuple(Target(*x, aten.amax.default) for x in zip(ends, places, strict=True))
        rows = _maxima_of_rows(peaks, scales, targets)
        drain = replace(drain, core=drain.core - rows.core)
        if not any(isinstance(each, Drain) and each.targets == targets for each in earlier):
            found.append(rows)
    return [*found, drain]


def _maxima_of_rows(
    peaks: Sequence[Peak], scales: tuple[Scale[View], ...], targets: tuple[Target, ...]
) -> Drain:
    value = peaks[0].source
    inner = frozenset(between([target.node for target in targets], [value]))
    core = _core(inner, value).union(*(peak.reductions for peak in peaks))
    return Drain(value, None, None, scales, targets, (Subject.of("absmax", value),), inner, core)


def _two_passes(group: list[Quantiser]) -> list[Drain | Declined]:
    """Each operation on a peak keeps or reverses the order. So the whole's scale is, bit for bit,
    the largest or the least of the scales that its rows would have."""
    first, casts = group[0], [each.cast for each in group]
    scales, found = scales_of(group, with_factors=True)
    reducers = [_reducer(scale.steps) for scale in scales]
    stored = {target.node for target in found}
    codes = next(
        (
            each
            for each in first.as_given
            if isinstance(each.given, Given) and each.given.element.node in stored
        ),
        None,
    )
    if codes is None or None in reducers:
        return [_declined(casts, "its scale cannot be taken from those of its rows")]
    targets = tuple(replace(each, reducer=reducers[each.scale or 0]) for each in found)
    second = _drain([replace(first, codes=codes), *group[1:]], None, (), [])
    if isinstance(second, Declined):
        return [second]
    rows = _maxima_of_rows([each.peak for each in group if each.peak], scales, targets)
    return [rows, replace(second, core=second.core - rows.core)]


def _reducer(operations: Sequence[Operation[View]]) -> Any:
    if any(
        isinstance(each.value, View) or (isinstance(each.value, float) and each.value <= 0)
        for each in operations
    ):
        return None
    reversals = sum(each.kind in ("reciprocal", "under") for each in operations)
    return aten.amin.default if reversals % 2 else aten.amax.default


def _drain(
    group: list[Quantiser], run: int | None, scales: tuple[Scale[View], ...], targets: list[Target]
) -> Drain | Declined:
    first, casts = group[0], [each.cast for each in group]
    targets = [*targets, *map(Target, casts)]
    ends = [target.node for target in targets]
    unrounded = in_place(Step(Element.whole(first.value)))[-1].node
    inner = frozenset(between(ends, [unrounded]) - between([first.value], [unrounded]))
    core = _core(inner, first.value) - set(ends)
    if any(reader not in inner for node in core for reader in nodes.readers(node)):
        return _declined(casts, "a value inside it is needed elsewhere")
    subjects = tuple(Subject.of("quantise", cast) for cast in casts)
    return Drain(first.value, run, first.codes, scales, tuple(targets), subjects, inner, core)


def _core(inner: Iterable[Node], value: Node) -> frozenset[Node]:
    """The computations on all of the values."""
    computed = (node for node in inner if nodes.is_tensor(node) and op(node) not in nodes.MOVES)
    return frozenset(node for node in computed if nodes.numel(node) == nodes.numel(value))


def _declined(casts: Iterable[Node], reason: str) -> Declined:
    return Declined(tuple(Subject.of("quantise", cast) for cast in casts), reason)
