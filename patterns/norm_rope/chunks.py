"""The same arithmetic on each chunk of a tensor, read as arithmetic on the whole of it."""

from collections.abc import Sequence
from dataclasses import replace

from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Index
from fx_fusion.patterns.algebra.polynomial import Atom, Term
from fx_fusion.patterns.algebra.trails import Step, Trail, common_steps, roundings
from fx_fusion.patterns.algebra.unproved import Unproved
from fx_fusion.patterns.graph.sizes import as_size, at_most


def stacked(terms: Sequence[Term], axis: Axis) -> Term:
    """One term that is `terms[i]` where `axis` is `i`."""
    if len({len(term.atoms) for term in terms}) != 1:
        raise Unproved("the chunks' terms differ in length")
    factors, atoms = [term.factor for term in terms], []
    for each_chunk in zip(*(term.atoms for term in terms), strict=True):
        trails = [atom.trail for atom in each_chunk]
        steps = [step for each in common_steps(trails) if (step := _evenly_spaced(each, axis))]
        if not steps or any(atom.inverse for atom in each_chunk):
            raise Unproved("the chunks do not read one tensor at even distances")
        atoms.append(Atom(Trail(tuple(steps))))
        # A factor includes the sign at the end of each trail, and the ends have moved.
        signs = [trail.end.sign * steps[-1].sign for trail in trails]
        factors = [factor * sign for factor, sign in zip(factors, signs, strict=True)]
    if len(set(factors)) != 1:
        raise Unproved("the chunks' terms differ in sign")
    return Term(factors[0], tuple(atoms), roundings(*terms))


def _evenly_spaced(steps: Sequence[Step], axis: Axis) -> Step | None:
    first = steps[0].element
    gap = as_size(steps[1].element.index.offset - first.index.offset)
    if not at_most(0, gap):
        return None
    whole = Element(first.node, first.index + Index.of(axis) * gap)
    parts = [
        replace(steps[0], element=whole.substitute(axis, Index(at))) for at in range(axis.size)
    ]
    return replace(steps[0], element=whole) if parts == list(steps) else None
