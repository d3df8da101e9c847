"""Quantisers as drains: once for all the layers that quantise one tensor alike."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion._forms.sink import CODE_DTYPES, Operation, Scale
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.trails import Step, in_place
from fx_fusion.patterns.algebra.unproved import Limit, Unproved, give_up
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.drain import Drain, Target
from fx_fusion.patterns.ends.quantisers import Given, Quantiser, quantiser_at
from fx_fusion.patterns.ends.scales import Peak, chain
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Subject, between

WIDEST_ROW = 32768


def are_taken(scan: Scan) -> bool:
    """Whether kernels are to quantise at all. Codes have no gradient."""
    return "quantise" not in scan.off and not scan.precedes_autograd


def drains_by_value(scan: Scan) -> dict[Node, Drain]:
    """What a finder may take on as a sink: by its value, and by what that is a rounding of."""
    found: dict[Node, Drain] = {}
    for drain in scan.once(find_drains) if are_taken(scan) else ():
        if isinstance(drain, Drain):
            for step in in_place(Step(Element.whole(drain.value))):
                found.setdefault(step.node, drain)
    return found


def find_drains(graph: Graph) -> list[Drain | Declined]:
    """A maximum over many rows takes two: the rows' maxima, then a quantiser with that scale."""
    found: list[Drain | Declined] = []
    alike: dict[Any, list[Quantiser]] = defaultdict(list)
    for cast in graph.find_nodes(op="call_function", target=prims.convert_element_type.default):
        is_candidate = nodes.is_tensor(cast) and nodes.dtype(cast) in CODE_DTYPES
        if not (is_candidate and nodes.is_real(cast.args[0]) and all(nodes.shape(cast) or [0])):
            continue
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
        if first.peak and _spans_rows(first.peak):
            found += _two_passes(group)
        else:
            found.append(_drain(group, first.peak.width if first.peak else None, *_scales(group)))
    return found


def _spans_rows(peak: Peak) -> bool:
    is_whole = not peak.run.terms and peak.width != nodes.shape(peak.source)[-1]
    return is_whole or not isinstance(peak.width, int) or peak.width > WIDEST_ROW


def _two_passes(group: list[Quantiser]) -> list[Drain | Declined]:
    """Each operation on a peak keeps or reverses the order. So the whole's scale is, bit for bit,
    the largest or the least of the scales that its rows would have."""
    first, casts = group[0], [each.cast for each in group]
    scales, found = _scales(group, with_factors=True)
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
    inner = frozenset(between(stored, [first.value]))
    reductions = (each.peak.reductions for each in group if each.peak)
    core, subjects = (
        _core(inner, first.value).union(*reductions),
        (Subject.of("absmax", first.value),),
    )
    rows = Drain(first.value, None, None, scales, targets, subjects, inner, core)
    return [rows, replace(second, core=second.core - core)]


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


def _scales(
    group: list[Quantiser], *, with_factors: bool = False
) -> tuple[tuple[Scale[View], ...], list[Target]]:
    """What else is computed from the peaks, and read by anything but the quantisers."""
    scales: list[Scale[View]] = []
    targets: dict[Node, Target] = {}
    for each in group:
        for node, scale in (
            _read_scales(each, None if with_factors else each.scaled) if each.peak else ()
        ):
            if node not in targets:
                is_shared = scale in scales and is_only_read(node)
                scales += [] if is_shared else [scale]
                targets[node] = Target(node, scales.index(scale) if is_shared else len(scales) - 1)
    return tuple(scales), list(targets.values())


def _read_scales(quantiser: Quantiser, scaled: Node | None) -> Iterator[tuple[Node, Scale[View]]]:
    """The operations on the peak that have a reader other than `scaled`."""
    assert quantiser.peak
    start = quantiser.peak.element.node
    found: dict[Node, Scale[View]] = {}

    def scales_among_readers(node: Node) -> Iterator[Node]:
        for user in nodes.consumers(node, nodes.is_view):
            if user not in found and (scale := _scale_at(user, start)):
                found[user] = scale
                yield user

    if own := _scale_at(start, start):
        found[start] = own
    for node in sorted(nodes.ancestors([start], scales_among_readers)):
        readers = nodes.consumers(node, lambda user: op(user) in nodes.MOVES and user not in found)
        if node in found and any(user not in found and user is not scaled for user in readers):
            yield node, found[node]


def _scale_at(node: Node, start: Node) -> Scale[View] | None:
    """The node as operations on the peak `start`, with the runs in their order."""
    if not nodes.is_real(node) or nodes.dtype(node) not in ACTIVATION_DTYPES:
        return None
    whole = Element.whole(node)
    links, peak, _ = chain(whole)
    is_whole = peak and peak.run == whole.index and nodes.numel(node) == nodes.numel(start)
    is_scale = is_whole and links[-1].element.node is start
    return Scale(links[-1].operations, nodes.dtype(node)) if is_scale else None


def _declined(casts: Iterable[Node], reason: str) -> Declined:
    return Declined(tuple(Subject.of("quantise", cast) for cast in casts), reason)
