"""The scales and the bias that a kernel applies as it reads: `x · row · column + bias`.

That is how the result of an int8 matmul, or of one with quantised weights, becomes an activation.
The bias may include what adapters add to such a layer.
"""

import math
from collections.abc import Callable

import torch
from torch.fx import Node

from fx_fusion._forms.common import Source
from fx_fusion._forms.form import ACTIVATION_DTYPES
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.polynomial import Atom, Expansion
from fx_fusion.patterns.algebra.trails import follow, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.ends.blends import blend_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op, prims
from fx_fusion.patterns.linear import is_lone_product

_MOST_SCALES = 3


def source_at(x: Element, operands: Operands) -> tuple[Element, Source[Element] | None]:
    """What to read in place of `x`, and what to apply to it."""
    if nodes.is_elementwise(follow(x).end.node):
        with trying("scaled tensor", x.node):
            return _scaled(x, operands)
    with trying("source in a kernel of its own", x.node):
        return blend_at(x, operands.channel) or (x, None)
    return x, None


def _scaled(x: Element, operands: Operands) -> tuple[Element, Source[Element]]:
    count = nodes.numel(follow(x).end.node)
    terms = Expansion(lambda node: nodes.numel(node) == count).terms(x)
    adapters = [
        term for term in terms if len(term.atoms) == 1 and is_lone_product(term.atoms[0].node)
    ]
    own = [term for term in terms if term not in adapters]
    if not 1 <= len(own) <= 2 or not all(term.atoms for term in own):
        raise Unproved("it is no product, with at most a bias")
    whole = max((atom for term in own for atom in term.atoms), key=_input_likeness)
    first, *biases = sorted(terms, key=lambda term: whole not in term.atoms)
    scales = first.without(whole)
    small = [atom for term in (scales, *biases) for atom in term.atoms]
    others = [atom for atom in small if atom in scales.atoms or not is_lone_product(atom.node)]
    if whole.inverse or whole.trail.end.sign != 1 or whole.element.index.axes != x.index.axes:
        raise Unproved("it does not read one tensor of its own size as it is")
    if len(scales.atoms) > _MOST_SCALES or any(map(_is_like(whole), others)):
        raise Unproved("it has too many factors, or another full tensor")
    signs = math.prod(atom.trail.end.sign for atom in scales.atoms)
    if scales.factor * signs != 1 or any(atom.inverse for atom in small):
        raise Unproved("it scales by a number, or divides")
    if nodes.depends([atom.node for atom in small], [whole.node]):
        raise Unproved("a scale is computed from the tensor, as in a norm")

    stored, rounded = _stored(whole, operands), roundings(scales, *biases)
    dtypes = nodes.dtype(x.node), operands.dtype
    if not all(
        each != torch.float64 and any(nodes.covers(each, d) for d in dtypes) for each in rounded
    ):
        raise Unproved("it rounds on the way to less than its own dtype, or is in float64")
    if not small and nodes.dtype(stored.node) != torch.int32:
        raise Unproved("it is only a cast")
    factors = tuple(operands.coefficient(atom.trail.steps[0].element) for atom in scales.atoms)
    return stored, Source(factors, operands.sum_of(biases))


def _stored(atom: Atom, operands: Operands) -> Element:
    """The tensor in memory behind the atom: its own, or the int32 one that it is a cast of."""
    trail = atom.trail
    if _widens_integers(atom.node) and operands.keeps({nodes.dtype(atom.node)}):
        trail = follow(Element(atom.node.all_input_nodes[0], atom.element.index))
    for step in reversed(trail.steps):
        dtype, element = nodes.dtype(step.node), step.element
        is_stored = dtype == torch.int32 or not nodes.is_elementwise(trail.end.node)
        is_readable = dtype in (*ACTIVATION_DTYPES, torch.int32) and step.sign == 1
        is_adjacent = views.memory_step(element, operands.channel) == 1
        is_real = not nodes.value(step.node).is_complex()
        is_whole = element.index.axes == atom.element.index.axes and views.is_viewable(element)
        if is_stored and is_readable and is_adjacent and is_real and is_whole:
            return element
    raise Unproved("what it scales is not in memory, with adjacent channels")


def _widens_integers(node: Node) -> bool:
    is_cast = op(node) is prims.convert_element_type
    return is_cast and nodes.dtype(node.all_input_nodes[0]) == torch.int32


def _input_likeness(atom: Atom) -> tuple[int, int, Node]:
    return len(atom.element.index.axes), _rank(atom), atom.node


def _is_like(whole: Atom) -> Callable[[Atom], bool]:
    """With a single token, a row of scales has all the axes too."""
    return lambda atom: atom.element.index.axes == whole.element.index.axes and _rank(atom) > 1


def _rank(atom: Atom) -> int:
    """As the arithmetic sees it, or as it is stored, whichever is less."""
    return min(nodes.value(step.node).dim() for step in atom.trail.steps)
