"""Rotations: both channels of a pair become `±a · table ± b · table`.

Rotate-half, interleaved, complex and matrix spellings differ only in ops that `follow` sees
through, so they are one case here. Nothing is assumed of the values in the tables.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Graph, Node

from fx_fusion._fusions.norm_rope.form import Rotation
from fx_fusion._torch.graphs import Stage, argument, stage_of
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Fold, Index, frame
from fx_fusion.patterns.algebra.operands import Operands, cheapest
from fx_fusion.patterns.algebra.polynomial import Expansion, Term
from fx_fusion.patterns.algebra.trails import Rounded, Step, common_steps, roundings
from fx_fusion.patterns.algebra.unproved import Limit, Unproved, give_up
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import as_size, at_most, quotient
from fx_fusion.patterns.norm_rope.chunks import stacked

ENTRY = Axis("entry", 2)
_ENDS = {aten.add, aten.sub, aten.sum, aten.addcmul, prims.fma, aten.view_as_real, *nodes.JOINS}


@dataclass(frozen=True)
class Pairing:
    """The first `rotary` of each `width` channels of a node are rotated."""

    width: int
    rotary: int
    interleaved: bool


@dataclass(frozen=True)
class Table:
    """An element over the axes `pair` and `ENTRY`. The two entries may lie the other way round."""

    element: Element
    pair: Axis
    reversed: bool


@dataclass(frozen=True)
class RotationMatch:
    x: Element
    rotation: Rotation[Table]
    rounded: Rounded
    core: frozenset[Node]


class NearMiss(Limit):
    """Sums of products that fall short of a rotation. A higher `rank` got further."""

    def __init__(self, rank: int, reason: str) -> None:
        super().__init__(reason)
        self.rank = rank


class Unsupported(NearMiss):
    """A true rotation that the normal form cannot hold."""

    def __init__(self, reason: str) -> None:
        super().__init__(4, reason)


def find_rotations(
    graph: Graph, norms: Iterable[Node]
) -> tuple[dict[Node, Pairing], dict[Node, NearMiss]]:
    """The first node that holds each whole rotation, and why other candidates hold none."""
    found: dict[Node, Pairing] = {}
    misses: dict[Node, NearMiss] = {}
    stops = set(norms)
    for node in graph.nodes:
        for pairing in _pairings(node):
            try:
                *rows, channel = frame(nodes.shape(node), pairing.width)
                rotary = Axis(channel.name, pairing.rotary)
                element = Element(node, Index.over(rows) * pairing.width + Index.of(rotary))
                operands = Operands(nodes.dtype(node), rotary)
                rotation_at([Step(element)], rotary, pairing.interleaved, stops, operands)
            except Unproved as miss:
                give_up("rotation", node, miss)
                if isinstance(miss, NearMiss):
                    misses[node] = max(misses.get(node, miss), miss, key=lambda each: each.rank)
            else:
                found[node] = pairing
                misses.pop(node, None)
                break
        if node in found or isinstance(misses.get(node), Unsupported):
            stops.add(node)
    return found, misses


def rotation_at(
    chunks: Sequence[Step],
    channel: Axis,
    interleaved: bool,
    stops: Container[Node],
    operands: Operands,
    across: Axis | None = None,
) -> RotationMatch:
    """Proves a rotation along all of `channel`: of one element, or one for each of `across`."""
    pair = Axis("pair", channel.size // 2)
    layouts = {True: (2, 1), False: (1, pair.size)}  # from pair to pair, and within one
    spacing, distance = layouts[interleaved]
    expansion = Expansion(lambda _: True, stops, opens_factors=False)
    results = []
    for half in (0, 1):
        position = Index.of(pair) * spacing + half * distance
        sums = [_two_products(expansion.terms(at.substitute(channel, position))) for at in chunks]
        products = zip(*sums, strict=True)
        results.append([stacked(each, across) for each in products] if across else sums[0])

    readings = list(_readings(results, pair, spacing, distance))
    if not readings and any(_readings(results, pair, *layouts[not interleaved])):
        raise Unsupported(
            "it changes the order of the channels; a pair must be neighbours, or half of the "
            "rotated width apart, in the input as in the result"
        )
    if not readings:
        raise NearMiss(
            2,
            "the two results of a pair do not read the same two channels; a pair must be "
            "neighbours or half of the rotated width apart, in the input as in the result",
        )
    # Tables with a value for every head could pass for the input. Both readings are right.
    best = max(readings, key=lambda each: (len(each.a.index.axes), each.a.node in stops))
    (t00, t01), (t10, t11) = best.tables
    cos, cos_signs = _table(t00, t11, pair, operands)
    sin, sin_signs = _table(t01, t10, pair, operands)
    if interleaved:  # a table that repeats every so many pairs tells the size of a head
        operands.folds += [Fold(channel, 2 * f.inner) for f in operands.folds if f.axis == pair]
    signs = (cos_signs[0], *sin_signs, cos_signs[1])
    start = best.a.substitute(pair, Index())
    x = Element(start.node, start.index + Index.of(channel) * best.channel_step)
    rounded = roundings(t00, t01, t10, t11)
    return RotationMatch(
        x, Rotation(cos, sin, interleaved, signs), rounded, frozenset(expansion.opened)
    )


@dataclass(frozen=True)
class _Reading:
    """One way to tell the input from the tables. `tables[i][j]` takes channel `j` to result `i`."""

    a: Element
    channel_step: int
    tables: tuple[tuple[Term, Term], ...]


def _pairings(node: Node) -> Iterator[Pairing]:
    if op(node) not in _ENDS or not nodes.is_real(node):
        return
    shape = nodes.shape(node)
    if len(shape) < 2 or 0 in shape:
        return
    widths = [(shape[-1], shape[-1])] if shape[-1] != 2 else []
    if 2 in shape[-2:]:
        widths.append((as_size(shape[-1] * shape[-2]),) * 2)
    if shape[-1] == 2:
        widths.append((2, 2))
    if op(node) in (aten.cat, aten.slice_scatter) and argument(node, "dim") in (-1, len(shape) - 1):
        # The second half of a partial rotation may land beside channels that are passed through.
        part = argument(node, "tensors")[0] if op(node) is aten.cat else argument(node, "src")
        widths += [(shape[-1], 2 * half) for half in nodes.shape(part)[-1:]]
    for width, rotary in dict.fromkeys(widths):
        is_static = isinstance(width, int) and isinstance(rotary, int)
        if is_static and 0 < rotary <= width and rotary % 2 == width % 2 == 0:
            yield from (Pairing(width, rotary, interleaved) for interleaved in (True, False))


def _two_products(terms: list[Term]) -> list[Term]:
    if sum(len(term.atoms) >= 2 for term in terms) < 2:
        raise Unproved("it is no sum of products")
    if len(terms) != 2 or any(len(t.atoms) != 2 or any(a.inverse for a in t.atoms) for t in terms):
        raise NearMiss(1, "a result is more than two products of a channel and a table value")
    if any(abs(term.factor) != 1 for term in terms):
        raise NearMiss(3, "a product is scaled by a number; fold that number into the table")
    return terms


def _readings(
    results: list[list[Term]], pair: Axis, spacing: int, distance: int
) -> Iterator[_Reading]:
    """Each way to see `a · table + b · table` in both results.

    For rotate-half with 4 pairs, `spacing` is 1 and `distance` 4, and the results at pair `p` are

        x[p] · cos[p] − x[p + 4] · sin[p]        x[p + 4] · cos[p + 4] + x[p] · sin[p + 4]

    Of all orders of the terms, and of either factor in each, one picks `x[p]`, `x[p + 4]`, `x[p]`
    and `x[p + 4]`: the same two elements twice, `distance` apart. The other factors are the tables.
    """
    orders = itertools.product(*(itertools.permutations(terms) for terms in results))
    for terms in ([*first, *second] for first, second in orders):  # by a, b, a, b
        for atoms in itertools.product(*(term.atoms for term in terms)):
            if atoms[0].element != atoms[2].element or atoms[1].element != atoms[3].element:
                continue
            for steps in common_steps([atom.trail for atom in atoms]):
                a, b = steps[0].element, steps[1].element
                step = quotient(as_size(b.index.offset - a.index.offset), distance)
                if not isinstance(step, int) or step < 1 or a.index.terms != b.index.terms:
                    continue
                in_line = pair.size == 1 or a.index.step(pair) == step * spacing
                if in_line and (steps[2].element, steps[3].element) == (a, b):
                    t00, t01, t10, t11 = map(Term.without, terms, atoms, steps)
                    yield _Reading(a, step, ((t00, t01), (t10, t11)))
                    break


def _table(
    first: Term, second: Term, pair: Axis, operands: Operands
) -> tuple[Table, tuple[int, int]]:
    """One tensor that holds the entries for both results, and the sign of each."""
    atoms = (first.atoms[0], second.atoms[0])
    readable = [operands.readable(atom.trail) for atom in atoms]
    options: dict[Element, tuple[Table, tuple[int, int]]] = {}
    for one, other in common_steps([atom.trail for atom in atoms]):
        index, second_index = one.element.index, other.element.index
        gap = as_size(second_index.offset - index.offset)
        if one not in readable[0] or other not in readable[1] or index.terms != second_index.terms:
            continue
        backwards = not at_most(0, gap)
        if backwards and not at_most(gap, 0):
            continue
        both = second_index + Index.of(ENTRY) * -gap if backwards else index + Index.of(ENTRY) * gap
        element = Element(one.element.node, both)
        signs = (
            int(first.factor) * one.sign * atoms[0].trail.end.sign,
            int(second.factor) * other.sign * atoms[1].trail.end.sign,
        )
        options[element] = Table(element, pair, backwards), signs
    try:
        return options[cheapest(_as_saved(list(options)))]
    except Unproved:
        reason = (
            "the two results of a pair read different table tensors; keep cos in one, sin in one"
        )
        raise Unsupported(reason) from None


def _as_saved(elements: list[Element]) -> list[Element]:
    """In training, they end at a copy of an input, which eager mode and Inductor would save.

    The input itself may be an inference tensor, or be written before the backward.
    """
    if not elements or stage_of((last := elements[-1].node).graph) is not Stage.PROBE:
        return elements
    *_, source = nodes.origins(last, nodes.MOVES - nodes.COPIES - nodes.JOINS)
    copies = [
        count
        for count, each in enumerate(elements[:-1], 1)
        if not nodes.is_view(each.node)
        if nodes.dtype(each.node).itemsize <= nodes.dtype(last).itemsize
    ]
    return elements[: copies[-1]] if copies and source.op != "call_function" else elements
