"""The sum in front of a norm: `clamp?(base + gates · norm?(branch))`."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from fx_fusion._forms.form import ACTIVATION_DTYPES, tensors_of
from fx_fusion._fusions.adaln.form import Addend, Residual
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index
from fx_fusion.patterns.algebra.operands import Operands, cheapest
from fx_fusion.patterns.algebra.pieces import Range
from fx_fusion.patterns.algebra.polynomial import Atom, Expansion
from fx_fusion.patterns.algebra.trails import Step, follow, roundings
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.ends.sources import source_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.graph.sizes import product
from fx_fusion.patterns.linear import is_lone_product
from fx_fusion.patterns.norm.norms import Norms, norm_at
from fx_fusion.patterns.sites.site import lost_rounding

_SUMS = (aten.add, aten.addcmul, prims.fma)
_MOST_GATES = 3  # with the two scales of an int8 layer that has no bias


@dataclass(frozen=True)
class ResidualMatch:
    """`chain` leads from the norm's input back to the sum. Its first `clamped` steps are final."""

    x: Element
    residual: Residual[Element]
    chain: tuple[Step, ...]
    clamped: int
    core: frozenset[Node]

    @property
    def total(self) -> Node:
        return self.chain[-1].element.node


def residual_at(
    element: Element, span: Range, norms: Norms, operands: Operands, unstored: Container[Node]
) -> ResidualMatch:
    """`unstored` holds the sums that earlier sites did not write, which this one adds again."""
    trail = follow(element, norms)
    chain, limit = list(trail.steps), None
    clamped = len(chain)
    if found := _clamp(trail.end.element):
        inner, limit = found
        chain += follow(replace(trail.end, element=inner), norms).steps
    total = chain[-1].element
    if op(total.node) not in _SUMS or total.node in norms or any(s.sign != 1 for s in chain):
        raise Unproved("the norm does not read a sum")

    # A product that something else reads is in memory anyway.
    expansion = Expansion(
        lambda node: node is total.node or (op(node) is aten.mul and _is_read_once(node)), norms
    )
    terms = expansion.terms(total)
    if len(terms) != 2 or not all(term.atoms for term in terms):
        raise Unproved("it is no sum of two tensors or products")
    if any(len(term.atoms) == 1 and is_lone_product(term.atoms[0].node) for term in terms):
        raise Unproved("the sum is a layer and its adapter, which a source reads")
    # The branch is the gated term, or else the later one: a matmul's output, which may be reused.
    base, branch = sorted(terms, key=lambda t: (len(t.atoms), _branch_likeness(t.atoms[0], ())))
    if len(base.atoms) != 1 or len(branch.atoms) > 1 + _MOST_GATES:
        raise Unproved("both of its terms are products, or one has too many gates")
    if any(atom.inverse for atom in (*base.atoms, *branch.atoms)):
        raise Unproved("it divides by a tensor")

    stored_as = min((nodes.dtype(s.element.node) for s in chain), key=lambda d: d.itemsize)
    operands = replace(operands, dtype=stored_as)
    y = max(branch.atoms, key=lambda atom: _branch_likeness(atom, norms))
    gates = [a.trail.steps[0].element for a in branch.without(y).atoms]
    signs = product(atom.trail.end.sign for atom in branch.atoms)
    if branch.factor * signs != 1 or base.factor * base.atoms[0].trail.end.sign != 1:
        raise Unproved("a term is negated, or scaled by a number")

    x, norm, core, rounded = y.trail.steps[0].element, None, set(), roundings(*terms)
    if y.node in norms and y.trail.end.sign == 1 and _is_read_once(y.node):
        match = norm_at(y.trail.end, norms[y.node], operands)
        if match.reduced == {operands.channel}:
            x, norm, core = match.x, match.norm, {norms[y.node].node}
            rounded = roundings(*terms, match)
    x = operands.activation(x, span.axes)
    addends = [e for e in base.atoms[0].trail.exact if nodes.dtype(e.node) in ACTIVATION_DTYPES]
    adjacent = [e for e in addends if views.memory_step(e, operands.channel) == 1]
    if not adjacent and base.atoms[0].node.op == "placeholder":
        raise Unproved("its base needs a transposing copy, in which Inductor adds for free")
    residual = Residual(
        cheapest(adjacent or addends), tuple(map(operands.coefficient, gates)), norm, limit
    )
    if lost_rounding(rounded, nodes.dtype(x.node), stored_as):
        raise Unproved("it rounds on the way to a dtype other than its own")
    if base.atoms[0].node in unstored:
        with trying("sum that goes on from an earlier one", total.node):
            before = residual_at(
                base.atoms[0].trail.steps[0].element, span, norms, operands, unstored
            )
            residual = _continuing(before, residual, stored_as)
    return ResidualMatch(x, residual, tuple(chain), clamped, frozenset(core))


def stored_nodes(match: ResidualMatch, span: Range, inner: Container[Node]) -> list[Node]:
    """The nodes that the stored sum must replace, given the site's `inner` nodes."""
    outside = [
        [user for user in nodes.readers(step.element.node) if user not in inner]
        for step in match.chain
    ]
    if not any(outside):
        return []
    deepest = max(at for at, users in enumerate(outside) if users)
    if deepest >= match.clamped:
        raise Unproved("the sum is also read before its clamp")
    dtypes = {_cast_dtype(user) for users in outside for user in users}
    step = match.chain[deepest]
    if len(dtypes) == 1 and None not in dtypes and sum(map(bool, outside)) == 1:
        # Inductor drops a cast down and up again, so the norm may bypass the one that others use.
        stored = outside[deepest]
        if sum(not is_only_read(each) for each in stored) > 1:
            raise Unproved("two tensors that must stay apart would become one")
    else:
        step = [s for s in follow(step.element).steps if not s.rounded and s.sign == 1][-1]
        stored = [step.element.node]
    whole = step.element.index == Index.over(span.axes)
    same_size = nodes.numel(stored[0]) == product(axis.size for axis in span.axes)
    if not (whole and same_size) or nodes.dtype(stored[0]) not in ACTIVATION_DTYPES:
        raise Unproved("the others read the sum in another layout or dtype")
    return stored


def is_better_recomputed(
    match: ResidualMatch, stored: list[Node], inner: Container[Node], operands: Operands
) -> bool:
    """Whether the sum's one later reader should add its parts again, as Inductor's would.

    Storing costs a write and a read, as much as reading two parts again. On that tie, what counts
    is the rounding that storing adds. Inductor reads a gate for each token again, too.
    """
    later = [
        user
        for node in stored
        for user in nodes.consumers(node, lambda n: nodes.is_view(n) or op(n) in nodes.COPIES)
        if user not in inner
    ]
    if len(later) != 1 or not nodes.is_elementwise(later[0]):
        return False
    if match.residual.norm or match.residual.limit:
        return False
    count, dtype = nodes.numel(stored[0]), nodes.dtype(stored[0])
    parts = [match.x, match.residual.base, *(each.branch for each in match.residual.earlier)]
    sourced = [source_at(each, operands) for each in parts if views.extent(each) == count]
    read = [x for x, _ in sourced]
    read += [x for _, source in sourced for x in tensors_of(source) if is_lone_product(x.node)]
    again = sum(nodes.dtype(each.node).itemsize for each in read)
    return again < 2 * dtype.itemsize or (again == 2 * dtype.itemsize and dtype != torch.float32)


def _continuing(
    before: ResidualMatch, residual: Residual[Element], dtype: torch.dtype
) -> Residual[Element]:
    """`residual`, with the parts of the sum `before` in place of its base."""
    own, rounded = before.residual, before.chain[-1].rounded
    if own.norm or own.limit or lost_rounding(rounded, nodes.dtype(before.x.node), dtype):
        raise Unproved("the earlier sum has a norm, a clamp or a rounding")
    return replace(residual, base=own.base, earlier=(*own.earlier, Addend(before.x, own.gates)))


def _clamp(element: Element) -> tuple[Element, float] | None:
    """The input and the limit of a symmetric clamp."""
    node = element.node
    inner: Any = node.args[0] if node.args else None
    if op(node) is not aten.clamp_max or op(inner) is not aten.clamp_min:
        return None
    low, high = argument(inner, "min"), argument(node, "max")
    if not isinstance(high, int | float) or low != -high or not 0 < high < math.inf:
        return None
    if not (nodes.is_real(inner.args[0]) and nodes.sole_reader(inner)):
        return None
    return Element(inner.args[0], element.index), float(high)


def _cast_dtype(node: Node) -> torch.dtype | None:
    """The dtype that `node` narrows to, if it is such a cast."""
    if op(node) is not prims.convert_element_type or not nodes.is_float(node):
        return None
    source: Any = node.args[0]
    return None if nodes.covers(nodes.dtype(node), nodes.dtype(source)) else nodes.dtype(node)


def _is_read_once(node: Node) -> bool:
    return len(nodes.consumers(node, lambda user: op(user) in nodes.MOVES - nodes.JOINS)) == 1


def _branch_likeness(atom: Atom, norms: Container[Node]) -> tuple[int, bool, bool, Node]:
    """Orders atoms. The likeliest branch is a full tensor that a layer made for this sum alone."""
    node = atom.node
    is_stored = node in norms or not nodes.is_elementwise(node)
    is_private = is_stored and node.op != "placeholder" and _is_read_once(node)
    return len(atom.element.index.axes), is_private, is_stored, node
