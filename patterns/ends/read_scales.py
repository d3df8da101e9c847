"""The scales that a quantiser must store, as other nodes read them."""

from collections.abc import Iterator
from dataclasses import replace

from torch.fx import Node

from fx_fusion._forms.form import tensors_of
from fx_fusion._forms.sink import SCALE_DTYPES, Scale
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.ends.drain import Target
from fx_fusion.patterns.ends.quantisers import Quantiser, to_a_peak
from fx_fusion.patterns.ends.scales import Peak, chain
from fx_fusion.patterns.ends.swizzles import swizzles_of
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.graph.sizes import quotient

WIDEST_ROW = 32768


def spans_rows(peak: Peak) -> bool:
    is_whole = not peak.run.terms and peak.width != nodes.shape(peak.source)[-1]
    return is_whole or not isinstance(peak.width, int) or peak.width > WIDEST_ROW


def scales_of(
    group: list[Quantiser], *, with_factors: bool = False
) -> tuple[tuple[Scale[View], ...], list[Target]]:
    """What else is computed from the peaks, and read by anything but the quantisers."""
    scales: list[Scale[View]] = []
    targets: dict[Node, Target] = {}
    for each in group:
        for node, scale, columns in (
            _read_scales(each, None if with_factors else each.scaled) if each.peak else ()
        ):
            if node not in targets:
                is_shared = scale in scales and is_only_read(node)
                scales += [] if is_shared else [scale]
                at = scales.index(scale) if is_shared else len(scales) - 1
                targets[node] = Target(node, at, columns=columns)
    return tuple(scales), list(targets.values())


def _read_scales(
    quantiser: Quantiser, scaled: Node | None
) -> Iterator[tuple[Node, Scale[View], int | None]]:
    """The operations on the peak that have a reader other than `scaled`."""
    assert quantiser.peak
    start = quantiser.peak.element.node
    found: dict[Node, Scale[View]] = {}

    def scales_among_readers(node: Node) -> Iterator[Node]:
        for user in nodes.consumers(node, nodes.is_view):
            if user not in found and (scale := _scale_at(user, quantiser)):
                found[user] = scale
                yield user

    if own := _scale_at(start, quantiser):
        found[start] = own
    reached = sorted(nodes.ancestors([start], scales_among_readers))
    way, swizzled = set[Node](), set[Node]()

    def passes(user: Node) -> bool:
        return (op(user) in nodes.MOVES or user in way) and user not in {*found, *swizzled}

    for node in (each for each in reached if each in found and found[each].dtype in SCALE_DTYPES):
        for columns in () if node in way else _scales_in_a_row(quantiser):
            ends, passed = swizzles_of(node, columns)
            yield from ((end, replace(found[node], swizzled=True), columns) for end in ends)
            way |= passed
            swizzled.update(ends)
        if not {*found, *swizzled, scaled}.issuperset(nodes.consumers(node, passes)):
            yield node, found[node], None


def _scales_in_a_row(quantiser: Quantiser) -> list[int]:
    """For each width that its values may have as a matrix."""
    assert quantiser.peak
    alike = nodes.ancestors(
        [quantiser.value], lambda x: [u for u in x.users if op(u) in nodes.SAME_VALUES]
    )
    widths = {nodes.shape(node)[-1] for node in alike if nodes.shape(node)}
    counts = (quotient(width, quantiser.peak.width) for width in widths if isinstance(width, int))
    return sorted(each for each in counts if isinstance(each, int) and each)


def _scale_at(node: Node, quantiser: Quantiser) -> Scale[View] | None:
    """The node as operations on the quantiser's peak, with the runs in their order."""
    assert quantiser.peak
    start = quantiser.peak.element.node
    if not nodes.is_tensor(node) or nodes.numel(node) != nodes.numel(start):
        return None
    # Two passes need operations that keep the order, and only a chain's do.
    follow = chain if spans_rows(quantiser.peak) else to_a_peak
    links, peak, _ = follow(whole := Element.whole(node))
    if not (peak and peak.run == whole.index and links[-1].element.node is start):
        return None
    # Another tensor may be computed from the codes.
    others = set(tensors_of(links[-1].operations)) - set(tensors_of(quantiser.codes.steps))
    is_early = all(each.node.op == "placeholder" for each in others)
    return Scale(links[-1].operations, nodes.dtype(node)) if is_early else None
