"""An element as a sum of products of other elements, however the graph groups them."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.trails import Rounded, Step, Trail, follow
from fx_fusion.patterns.algebra.unproved import Limit, Unproved
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import as_size, product

ARITHMETIC = {aten.add, aten.sub, aten.mul, aten.div, aten.reciprocal, aten.addcmul, prims.fma}
_MOST_TERMS = 8
_MOST_DEPTH = 8


@dataclass(frozen=True)
class Atom:
    """The value at the end of `trail`, or its reciprocal."""

    trail: Trail
    inverse: bool = False

    @property
    def element(self) -> Element:
        return self.trail.end.element

    @property
    def node(self) -> Node:
        return self.element.node


@dataclass(frozen=True)
class Term:
    """`factor` includes the sign at the end of each atom's trail. `rounded` lies above them."""

    factor: float
    atoms: tuple[Atom, ...] = ()
    rounded: Rounded = frozenset()

    def without(self, atom: Atom, at: Step | None = None) -> Term:
        """What multiplies `atom`, if that is read at a step of its trail, or else at its end."""
        at, place = at or atom.trail.end, self.atoms.index(atom)
        others = self.atoms[:place] + self.atoms[place + 1 :]
        return Term(self.factor * at.sign * atom.trail.end.sign, others, self.rounded | at.rounded)

    def step_to(self, atom: Atom) -> Step:
        return Step(atom.element, 1, self.without(atom).rounded)

    def scaled(self, factor: float, rounded: Rounded = frozenset()) -> Term:
        return Term(self.factor * factor, self.atoms, self.rounded | rounded)


@dataclass
class Expansion:
    """Opens the arithmetic that `opens` picks. Like terms stay apart: `inf − inf` is not 0."""

    opens: Callable[[Node], bool]
    stops: Container[Node] = ()
    opens_factors: bool = True
    opened: set[Node] = field(default_factory=set)

    def terms(self, start: Element | Step, depth: int = 0, is_factor: bool = False) -> list[Term]:
        if isinstance(start, Step):
            return [term.scaled(start.sign, start.rounded) for term in self.terms(start.element)]
        root = None if depth else start.node  # it is opened even if it is one of the stops
        trail = follow(start, self.stops, past=root)
        end, node = trail.end, trail.end.node
        is_open = op(node) in ARITHMETIC or _sums_a_pair(node)
        closed = (node in self.stops and node is not root) or (is_factor and not self.opens_factors)
        if closed or not is_open or not nodes.is_float(node) or not self.opens(node):
            return [Term(end.sign, (Atom(trail),))]
        if depth == _MOST_DEPTH:
            raise Limit("the expression is too deep")
        self.opened.add(node)
        terms, rounded = self._open(end.element, depth + 1), end.into(end.element).rounded
        if len(terms) > _MOST_TERMS:
            raise Limit("the expression has too many terms")
        return [term.scaled(end.sign, rounded) for term in terms]

    def _open(self, element: Element, depth: int) -> list[Term]:
        node, target = element.node, op(element.node)

        def part(position: int, is_factor: bool = False) -> list[Term]:
            source = node.args[position]
            if not (isinstance(source, Node) and nodes.is_tensor(source)):
                return [Term(_number(source))]
            if nodes.value(source).is_complex() != is_complex:
                raise Unproved("it mixes real and complex tensors")
            return self.terms(element.operand(source), depth, is_factor)

        is_complex = nodes.value(node).is_complex()
        if is_complex and not all(map(nodes.is_tensor, node.args)):
            raise Unproved("it mixes a complex tensor with a number")
        if target is aten.sum:
            return [term for each in _summands(element) for term in self.terms(each, depth)]
        if target in (aten.add, aten.sub):
            alpha = _number(argument(node, "alpha"))
            return part(0) + _scaled(part(1), alpha if target is aten.add else -alpha)
        if is_complex:
            return self._complex_product(element, depth)
        if target is aten.mul:
            by_number = not nodes.is_tensor(node.args[1])
            return _times(part(0, not by_number), part(1, True))
        if target is aten.addcmul:
            products = _times(part(1, True), part(2, True))
            return part(0) + _scaled(products, _number(argument(node, "value")))
        if target is prims.fma:
            return _times(part(0, True), part(1, True)) + part(2)
        if target is aten.reciprocal:
            return _inverted(part(0, True))
        if argument(node, "rounding_mode") is not None:
            raise Unproved("it rounds its quotient")
        return _times(part(0, True), _inverted(part(1, True)))

    def _complex_product(self, element: Element, depth: int) -> list[Term]:
        position, part = element.index.divide(2)
        sources: Any = element.node.args
        if op(element.node) is not aten.mul or part.terms or part.offset not in (0, 1):
            raise Unproved("it is no part of a complex product")
        if not all(nodes.is_tensor(each) and nodes.value(each).is_complex() for each in sources):
            raise Unproved("a factor of the complex product is real")
        halves = [Element(element.node, position * 2 + half) for half in (0, 1)]
        (a, b), (c, d) = (
            [self.terms(half.operand(source), depth, True) for half in halves] for source in sources
        )
        if part.offset:
            return _times(a, d) + _times(b, c)
        return _times(a, c) + _scaled(_times(b, d), -1)


def _number(value: Any) -> float:
    if isinstance(value, Node) and isinstance(nodes.value(value), torch.SymInt):
        value = as_size(value)  # a width that has been pinned
    if type(value) not in (int, float) or not math.isfinite(value):
        raise Unproved("a number is symbolic, or not finite")
    return value


def _sums_a_pair(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList or len(argument(node, "dim") or ()) != 1:
        return False
    source = nodes.value(argument(node, "self"))
    if not nodes.is_float(argument(node, "self")) or source.dim() == 0:
        return False
    return nodes.shape(argument(node, "self"))[_summed_dim(node)] == 2


def _summed_dim(node: Node) -> int:
    return argument(node, "dim")[0] % nodes.value(argument(node, "self")).dim()


def _summands(element: Element) -> Iterator[Element]:
    source = argument(element.node, "self")
    inner_size = product(nodes.shape(source)[_summed_dim(element.node) + 1 :])
    outer, inner = element.index.divide(inner_size)
    return (Element(source, (outer * 2 + half) * inner_size + inner) for half in (0, 1))


def _scaled(terms: list[Term], factor: float) -> list[Term]:
    return [term.scaled(factor) for term in terms]


def _times(first: list[Term], second: list[Term]) -> list[Term]:
    return [
        Term(a.factor * b.factor, a.atoms + b.atoms, a.rounded | b.rounded)
        for a in first
        for b in second
    ]


def _inverted(terms: list[Term]) -> list[Term]:
    if len(terms) != 1 or terms[0].factor == 0:
        raise Unproved("it divides by a sum, or by zero")
    atoms = tuple(replace(atom, inverse=not atom.inverse) for atom in terms[0].atoms)
    return [Term(1 / terms[0].factor, atoms, terms[0].rounded)]
