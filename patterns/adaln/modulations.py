"""Modulations: `norm · scale + shift`, where scale and shift come from the conditioning."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch.fx import Node

from fx_fusion._forms.common import Coefficient
from fx_fusion._forms.form import tensors_of
from fx_fusion._fusions.adaln.form import Modulation
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index, frame
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.polynomial import ARITHMETIC, Expansion
from fx_fusion.patterns.algebra.trails import Step, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op

_CARRIES = nodes.MOVES - {aten.cat, aten.select_scatter}


@dataclass(frozen=True)
class ModulationMatch:
    normed: Step
    modulation: Modulation[Element]
    inner: frozenset[Node]


def modulation_at(result: Step, norm: Node, operands: Operands) -> ModulationMatch:
    through = ARITHMETIC | _CARRIES
    expansion = Expansion(lambda node: nodes.feeds({norm}, node, through, steps=20), stops={norm})
    scales, shifts, normed = [], [], set()
    for term in expansion.terms(result):
        own = [atom for atom in term.atoms if atom.node is norm]
        if len(own) > 1 or any(atom.inverse for atom in own):
            raise Unproved("it is not linear in the norm")
        if own:
            scales.append(term.without(own[0]))
            normed.add(own[0].element)
        else:
            shifts.append(term)
    if len(normed) != 1:
        raise Unproved("it does not read one element of the norm")
    scale, shift = operands.sum_of(scales), operands.sum_of(shifts)
    if scale == Coefficient((), 1.0):
        scale = None
    if any(each and not each.terms for each in (scale, shift)):
        raise Unproved("its scale or shift is a mere number")
    step = Step(normed.pop(), rounded=roundings(*scales, *shifts))
    return ModulationMatch(
        step, Modulation(scale, shift), frozenset(expansion.opened - {result.node})
    )


def find_modulations(norm: Node, width: int) -> tuple[list[Node], bool]:
    """The modulations of a norm, and whether anything else reads it."""
    found: dict[Node, ModulationMatch] = {}
    is_read_plain = False
    for user in _next(norm):
        *_, last = None, *_ever_longer(user, norm, width)
        if last and _is_conditioning(last[1].modulation, frame(nodes.shape(last[0]), width)):
            found[last[0]] = last[1]
        else:
            is_read_plain = True
    # Written in place, a product and the sum after it both seem to read the norm.
    inner = {node for match in found.values() for node in match.inner}
    return [node for node in found if node not in inner], is_read_plain


def _ever_longer(node: Node, norm: Node, width: int) -> Iterator[tuple[Node, ModulationMatch]]:
    """`node` and its sole readers, for as long as each is a modulation."""
    if op(node) in ARITHMETIC and (match := _match(node, norm, width)):
        yield node, match
        if len(following := _next(node)) == 1:
            yield from _ever_longer(following[0], norm, width)


def _next(node: Node) -> list[Node]:
    return nodes.consumers(node, lambda user: op(user) in _CARRIES)


def _match(node: Node, norm: Node, width: int) -> ModulationMatch | None:
    if not nodes.is_real(node) or 0 in nodes.shape(node):
        return None
    with trying("modulation", node):
        axes = frame(nodes.shape(node), width)
        everywhere = Index.over(axes)
        result, operands = Step(Element(node, everywhere)), Operands(nodes.dtype(node), axes[-1])
        match = modulation_at(result, norm, operands)
        normed = match.normed.element.index
        if normed.step(axes[-1]) != 1 or normed.axes != everywhere.axes:
            raise Unproved("it does not read each row of the norm once, and whole")
        return match
    return None


def _is_conditioning(modulation: Modulation[Element], axes: tuple[Axis, ...]) -> bool:
    """Tells a modulation from a mask, an output gate, and the residual sum of a sandwich norm."""
    scale, shift = modulation.scale, modulation.shift
    if not any(axes[-1] in each.index.axes for each in tensors_of(modulation)):
        return False
    if scale and scale.constant == 1:
        return not scale.tanh
    everywhere = Index.over(axes).axes

    def is_activation(coefficient: Coefficient[Element] | None) -> bool:
        tensors = tensors_of(coefficient)
        return len(everywhere) > 1 and any(each.index.axes == everywhere for each in tensors)

    return not (scale and scale.tanh) and is_activation(scale) == is_activation(shift)
