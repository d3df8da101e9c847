"""AdaLN sites.

Before                                      After
    r = x + gate * y                            r, out = adaln([y], [x, gate, scale, shift], ...)
    out = layer_norm(r) * (1 + scale) + shift
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from fx_fusion._forms import AdaLN, Field, Modulation, Role, Rows, map_tensors, tensors_of
from fx_fusion.patterns import nodes, views
from fx_fusion.patterns.elements import Element, follow
from fx_fusion.patterns.index import Axis, Fold, Unproved, folded, frame
from fx_fusion.patterns.modulations import find_modulations, modulation_at
from fx_fusion.patterns.nodes import op
from fx_fusion.patterns.norms import Norms, norm_at
from fx_fusion.patterns.operands import Operands
from fx_fusion.patterns.pieces import Range, in_pieces, resting_places
from fx_fusion.patterns.readers import is_only_read
from fx_fusion.patterns.residuals import (
    ResidualMatch,
    is_better_recomputed,
    residual_at,
    stored_nodes,
)
from fx_fusion.patterns.sites import Output, Part, Site, between, lost_rounding
from fx_fusion.patterns.sizes import Size, at_most, product
from fx_fusion.patterns.views import Recipe

_MOST_RESULTS = 3


@dataclass(frozen=True)
class _Piece:
    form: Rows[Element]
    norm: Node
    roots: tuple[Node, ...]  # a modulation, or the norm itself, for each result
    rounded: frozenset[torch.dtype]
    residual: ResidualMatch | None
    core: set[Node]

    @property
    def claims(self) -> tuple[Node, ...]:
        """What no other site may compute."""
        return (*self.roots, self.residual.total) if self.residual else self.roots


_Pieces = list[tuple[Range, _Piece]]


def find_adaln(norms: Norms) -> list[Site]:
    """If a site turns out to read a sum that an earlier one did not store, that one must."""
    finder = _Finder(norms, must_store=())
    sites = list(finder.sites())
    leaves = [leaf for site in sites for leaf in site.leaves]
    read = nodes.ancestors(leaves, lambda n: n.all_input_nodes if op(n) in nodes.MOVES else ())
    missed = finder.unstored.intersection(read)
    return list(_Finder(norms, missed).sites()) if missed else sites


class _Finder:
    def __init__(self, norms: Norms, must_store: Container[Node]) -> None:
        self._norms, self._must_store = norms, must_store
        self.unstored: set[Node] = set()
        self._norm_of: dict[Node, Node] = {}  # by modulation
        self._roots: dict[Node, list[Node]] = {}
        for norm, statistic in norms.items():
            modulations, is_read_plain = find_modulations(norm, statistic.width)
            self._norm_of |= dict.fromkeys(modulations, norm)
            self._roots[norm] = modulations + [norm] * is_read_plain
        self._stops = {*norms, *self._norm_of}
        self._taken: set[Node] = set()  # roots and residual sums

    def sites(self) -> Iterator[Site]:
        for norm, roots in self._roots.items():
            together = 1 < len(roots) <= _MOST_RESULTS and not self._taken.intersection(roots)
            if together:
                with contextlib.suppress(Unproved):
                    ends = [list(resting_places(root, joins=False))[-1][1] for root in roots]
                    yield self._site(ends, norm)
            for root in roots:
                if root not in self._taken:
                    yield from self._site_around(root, norm)

    def _site_around(self, root: Node, norm: Node) -> Iterator[Site]:
        reason = ""
        for _, end in reversed(list(resting_places(root, joins=root is not norm))):
            try:
                yield self._site([end], norm)
                return
            except Unproved as obstacle:
                reason = str(obstacle) or reason
        if root is not norm:
            reason = reason or "its layout is not one of rows and adjacent channels"
            yield Site([Part("modulate", root, nodes.shape(root))], declined=reason)

    def _site(self, ends: list[Node], norm: Node) -> Site:
        """The site that yields all of `ends`, with its residual sum if that can be stored."""
        if any(nodes.shape(end) != nodes.shape(ends[0]) for end in ends):
            raise Unproved
        axes = frame(nodes.shape(ends[0]), self._norms[norm].width)
        sizes = [axis.size for axis in axes]
        if len(sizes) < 2:
            axes = frame([1, *sizes])
        elif len(sizes) > 4:  # a grid of tokens
            axes = frame([*sizes[:2], product(sizes[2:-1]), sizes[-1]])
        try:
            return self._assemble(ends, *self._describe(ends, axes, with_residual=True))
        except Unproved:
            return self._assemble(ends, *self._describe(ends, axes, with_residual=False))

    def _describe(
        self, ends: list[Node], axes: tuple[Axis, ...], with_residual: bool
    ) -> tuple[tuple[Axis, ...], _Pieces]:
        """Parts the tokens into frames where that makes an operand smaller."""
        if not 2 <= len(axes) <= 4:
            raise Unproved("it has more than three dimensions in front of its channels")
        folds: list[Fold] = []
        coarse = in_pieces(
            axes, axes[-2:-1], lambda part: self._piece(ends, part, with_residual, folds)
        ).pieces
        for fold in folds:
            if fold.axis in axes[:-1] and len(coarse) == 1:
                with contextlib.suppress(Unproved):
                    finer = self._describe(ends, folded(axes, fold), with_residual)
                    fewer, more = _values(finer[1]), _values(coarse)
                    if len(finer[1]) == 1 and fewer != more and at_most(fewer, more):
                        return finer
        return axes, coarse

    def _piece(
        self, ends: list[Node], part: Range, with_residual: bool, folds: list[Fold]
    ) -> _Piece:
        widest = max((nodes.dtype(end) for end in ends), key=lambda dtype: dtype.itemsize)
        operands = Operands(widest, part.axes[-1], folds)
        roots, modulations, normed, rounded = [], [], set(), set[torch.dtype]()
        for end in ends:
            trail = follow(Element(end, part.index), self._stops)
            part.cut_where(trail)
            element, modulation = trail.end.element, Modulation[Element]()
            is_free = element.node in self._stops and element.node not in self._taken
            if not is_free or trail.end.sign != 1:
                raise Unproved
            roots.append(element.node)
            rounded |= trail.end.rounded
            if element.node in self._norm_of:
                found = modulation_at(element, self._norm_of[element.node], operands)
                element, modulation = found.normed, found.modulation
                rounded |= found.rounded
            modulations.append(modulation)
            normed.add(element)
        element, *others = normed
        match = norm_at(element, self._norms[element.node], operands)
        if others or match.reduced != {operands.channel}:
            raise Unproved

        part.cut_where(follow(match.x))
        residual = self._residual(match.x, part, operands) if with_residual else None
        x = residual.x if residual else operands.activation(match.x, part.axes)
        form = Rows(x, match.norm, tuple(modulations), residual.residual if residual else None)
        core = {self._norms[element.node].node, *(residual.core if residual else ())}
        return _Piece(form, element.node, tuple(roots), match.rounded | rounded, residual, core)

    def _residual(self, x: Element, part: Range, operands: Operands) -> ResidualMatch | None:
        try:
            match = residual_at(x, part, self._norms, operands, self.unstored)
        except Unproved:
            return None
        narrows = lost_rounding(match.chain[-1].rounded, nodes.dtype(match.x.node), operands.dtype)
        return None if narrows or match.total in self._taken else match

    def _assemble(self, ends: list[Node], axes: tuple[Axis, ...], pieces: _Pieces) -> Site:
        shape, dtypes = [axis.size for axis in axes], tuple(map(nodes.dtype, ends))
        leaves = [each.node for _, piece in pieces for each in tensors_of(piece.form)]
        outputs = list(self._stored_sums(pieces, shape, between(ends, leaves)))
        sum_dtype = _sum_dtype(outputs, pieces, dtypes)
        for number, end in enumerate(ends, start=1 if sum_dtype else 0):
            recipe = Recipe(shape)
            recipe.reshape(nodes.shape(end))
            outputs.append(Output(end, number, tuple(recipe.ops), views.is_row_major(end)))

        parts = list(dict.fromkeys(each for _, piece in pieces for each in _parts(piece)))
        if not parts or nodes.depends(leaves, [output.node for output in outputs]):
            raise Unproved
        form = AdaLN(tuple(_as_views(p.form, part.axes) for part, p in pieces), dtypes, sum_dtype)
        core = frozenset(node for _, piece in pieces for node in piece.core)
        self._taken.update(node for _, piece in pieces for node in piece.claims)
        return Site(parts, form, outputs, core, _lost_rounding(pieces, sum_dtype, dtypes))

    def _stored_sums(
        self, pieces: _Pieces, shape: Sequence[Size], inner: set[Node]
    ) -> Iterator[Output]:
        """The nodes outside the site that the stored residual sum stands in for."""
        stored = [stored_nodes(p.residual, part, inner) if p.residual else [] for part, p in pieces]
        needed = [(p.residual, each) for (_, p), each in zip(pieces, stored, strict=True) if each]
        optional = [
            match.total
            for match, targets in needed
            if match and match.total not in self._must_store
            if is_better_recomputed(match, targets, inner)
        ]
        if len(optional) == len(needed):
            self.unstored.update(optional)
            return
        is_whole = len(pieces) == 1
        for (part, piece), targets in zip(pieces, stored, strict=True):
            if not piece.residual or not (is_whole or all(map(is_only_read, targets))):
                raise Unproved
            for node in targets:
                recipe = Recipe(shape)
                recipe.slice(len(shape) - 2, part.start, part.axes[-2].size)
                recipe.reshape(nodes.shape(node))
                yield Output(node, 0, tuple(recipe.ops), is_whole and views.is_row_major(node))


def _sum_dtype(
    sums: list[Output], pieces: _Pieces, dtypes: Sequence[torch.dtype]
) -> torch.dtype | None:
    """The norm will read the sum as stored, which must not be a rounding of our own."""
    stored = {nodes.dtype(output.node) for output in sums}
    if len(stored) > 1:
        raise Unproved
    for _, piece in pieces:
        added = stored - piece.residual.chain[-1].rounded if piece.residual else stored
        if any(lost_rounding(added, nodes.dtype(piece.form.x.node), each) for each in dtypes):
            raise Unproved
    return next(iter(stored), None)


def _lost_rounding(
    pieces: _Pieces, sum_dtype: torch.dtype | None, dtypes: Sequence[torch.dtype]
) -> str | None:
    for (_, piece), dtype in itertools.product(pieces, dtypes):
        own = nodes.dtype(piece.form.x.node), sum_dtype or dtype, dtype
        if reason := lost_rounding(piece.rounded, *own):
            return reason
    return None


def _parts(piece: _Piece) -> Iterator[Part]:
    modulated = [root for root in piece.roots if root is not piece.norm]
    yield from (Part("modulate", root, nodes.shape(root)) for root in modulated)
    if not modulated and piece.form.residual and piece.form.residual.gates:
        yield Part("residual_norm", piece.norm, nodes.shape(piece.norm))


def _values(pieces: _Pieces) -> Size:
    return sum(views.extent(each) for _, piece in pieces for each in tensors_of(piece.form))


def _as_views(form: Rows[Element], axes: Sequence[Axis]) -> Rows[views.View]:
    def convert(each: Element, field: Field) -> views.View:
        return views.view(each, axes, rank=len(axes) if field.role is Role.INPUT else 0)

    return map_tensors(form, convert)
