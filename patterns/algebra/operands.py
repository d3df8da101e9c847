"""Picks the tensors that a kernel will read, as far back as its addressing can reach."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.common import Choice, Coefficient
from fx_fusion._forms.form import OPERAND_DTYPES
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Fold
from fx_fusion.patterns.algebra.polynomial import Term
from fx_fusion.patterns.algebra.trails import Step, Trail, follow
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import at_most, times

_MOST_TERMS = 3


@dataclass
class Operands:
    """Reads the operands of one site. It skips no rounding to less than `dtype` can hold."""

    dtype: torch.dtype
    channel: Axis
    folds: list[Fold] = field(default_factory=list)  # finer axes that might reach further

    def keeps(self, rounded: Iterable[torch.dtype]) -> bool:
        return all(nodes.covers(each, self.dtype) for each in rounded)

    def note(self, obstacle: Unproved | None) -> None:
        if isinstance(obstacle, Fold):
            self.folds.append(obstacle.kept())

    def activation(self, element: Element, axes: Sequence[Axis]) -> Element:
        """Where the very values of `element` lie, with adjacent channels if possible."""
        trail, wanted = follow(element), {axis for axis in axes if axis.size != 1}
        self.note(trail.obstacle)
        usable = [
            each
            for each in trail.exact
            if each.index.axes == wanted
            and not nodes.value(each.node).is_complex()
            and nodes.dtype(each.node) in OPERAND_DTYPES
            and views.is_viewable(each)
        ]
        if not usable:
            raise Limit("its input is broadcast, or is no strided view")
        adjacent = [each for each in usable if views.memory_step(each, self.channel) == 1]
        return (adjacent or usable)[-1]

    def readable(self, trail: Trail) -> list[Step]:
        self.note(trail.obstacle)
        return [
            step
            for step in trail.steps
            if self.keeps(step.rounded) and nodes.dtype(step.element.node) in OPERAND_DTYPES
        ]

    def sum_of(self, terms: Sequence[Term]) -> Coefficient[Element] | None:
        """The coefficient of `terms`, each of which is a number or a single atom."""
        parts = []
        for term in terms:
            if not term.atoms:
                parts.append(Coefficient[Element]((), term.factor))
                continue
            atom, *others = term.atoms
            if others or atom.inverse or abs(term.factor) != 1:
                raise Unproved("a term of the coefficient is a product, or is scaled")
            parts.append(self._coefficient(atom.trail, int(term.factor) * atom.trail.end.sign))
        return _added(parts) if parts else None

    def coefficient(self, element: Element) -> Coefficient[Element]:
        return self._coefficient(follow(element), 1)

    def _coefficient(self, trail: Trail, sign: int, depth: int = 0) -> Coefficient[Element]:
        """`sign` times the first element of `trail`."""
        steps = [step for step in self.readable(trail) if step.sign == sign]
        if not steps:
            raise Unproved("the coefficient has the wrong sign, or a dtype that cannot be read")
        deepest = steps[-1].element
        if self.channel not in deepest.index.axes and _is_from_a_maximum(deepest.node):
            # A quantiser's scale is read where its producer will store it.
            moved = [step for step in steps if step.node >= _first_cast(steps)]
            return Coefficient((cheapest([step.element for step in moved]),))
        dtype = nodes.dtype(deepest.node)
        if depth < _MOST_TERMS and self.keeps({dtype}) and dtype != torch.float64:
            try:
                return self._opened(deepest, depth + 1)
            except Unproved as obstacle:
                self.note(obstacle)
        return Coefficient((cheapest([step.element for step in steps]),))

    def _opened(self, element: Element, depth: int) -> Coefficient[Element]:
        node = element.node

        def part(source: Any) -> Coefficient[Element]:
            if type(source) in (int, float) and abs(source) < float("inf"):
                return Coefficient((), float(source))
            if not nodes.is_float(source) or nodes.value(node).is_complex():
                raise Unproved("an addend is no real tensor or finite number")
            return self._coefficient(follow(element.operand(source)), 1, depth)

        if op(node) is aten.add and argument(node, "alpha") == 1:
            return _added([part(node.args[0]), part(node.args[1])])
        if op(node) is aten.tanh and not (inner := part(node.args[0])).tanh:
            return replace(inner, tanh=True)
        if node.target is aten.where.self:
            mask = element.operand(argument(node, "condition"))
            return self._chosen(mask, part(node.args[1]), part(node.args[2]))
        raise Unproved("the coefficient is no sum, tanh or choice")

    def _chosen(
        self, mask: Element, chosen: Coefficient[Element], otherwise: Coefficient[Element]
    ) -> Coefficient[Element]:
        mask = cheapest(follow(mask).exact)
        alike = replace(chosen, terms=()) == replace(otherwise, terms=())
        if not alike or len(chosen.terms) != len(otherwise.terms):
            raise Unproved("the two choices are unlike")
        if self.channel in mask.index.axes or nodes.dtype(mask.node) != torch.bool:
            raise Unproved("the mask varies within a row, or is no bool")
        terms: list[Element | Choice[Element]] = []
        for first, second in zip(chosen.terms, otherwise.terms, strict=True):
            if isinstance(first, Choice) or isinstance(second, Choice):
                raise Unproved("it is a choice among choices")
            terms.append(first if first == second else Choice(mask, first, second))
        return replace(chosen, terms=tuple(terms))


def cheapest(elements: Sequence[Element]) -> Element:
    """Of one value's elements, nearest first: one that is in memory anyway, or the smallest."""
    usable = filter(views.is_viewable, reversed(elements))
    if (best := next(usable, None)) is None:
        raise Limit("an operand is no strided view")
    if nodes.is_elementwise(best.node):
        for each in usable:
            is_smaller = at_most(_bytes(each.node) + 1, _bytes(best.node))
            if is_smaller and nodes.is_elementwise(each.node):
                best = each
    return best


def _is_from_a_maximum(node: Node) -> bool:
    def inputs(each: Node) -> list[Node]:
        return each.all_input_nodes if nodes.is_elementwise(each) or nodes.is_view(each) else []

    return any(op(each) in (aten.amax, aten.max) for each in nodes.nearby(node, inputs, steps=12))


def _first_cast(steps: Sequence[Step]) -> Node:
    return next((step.node for step in steps if op(step.node) in nodes.COPIES), steps[-1].node)


def _bytes(node: Node) -> Any:
    return times(nodes.numel(node), nodes.dtype(node).itemsize)


def _added(parts: list[Coefficient[Element]]) -> Coefficient[Element]:
    if len(parts) == 1:
        return parts[0]
    terms = tuple(term for part in parts for term in part.terms)
    if any(part.tanh for part in parts) or len(terms) > _MOST_TERMS:
        raise Unproved("the coefficient has too many terms, or a tanh among them")
    return Coefficient(terms, float(sum(part.constant for part in parts)))
