"""AdaLN sites.

Before                                      After
    r = x + gate * y                            r, out = adaln([y], [x, gate, scale, shift], ...)
    out = layer_norm(r) * (1 + scale) + shift
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from fx_fusion._forms.common import Norm
from fx_fusion._forms.form import tensors_of
from fx_fusion._forms.sink import Sink
from fx_fusion._fusions.adaln.form import AdaLN, Addend, Modulation, Rows
from fx_fusion._torch.graphs import storage_id
from fx_fusion.patterns.adaln.modulations import find_modulations, modulation_at
from fx_fusion.patterns.adaln.residuals import (
    ResidualMatch,
    is_better_recomputed,
    residual_at,
    stored_nodes,
)
from fx_fusion.patterns.algebra import views
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Axis, Fold, folded, rows_of_width
from fx_fusion.patterns.algebra.operands import Operands
from fx_fusion.patterns.algebra.pieces import Range, in_pieces, resting_places
from fx_fusion.patterns.algebra.trails import Rounded, Step, follow, roundings, same_values
from fx_fusion.patterns.algebra.unproved import Limit, Unproved, give_up, trying
from fx_fusion.patterns.algebra.views import Recipe, View
from fx_fusion.patterns.ends.drain import Drain
from fx_fusion.patterns.ends.drains import drains_by_value
from fx_fusion.patterns.ends.sources import source_at
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import op
from fx_fusion.patterns.graph.readers import is_only_read
from fx_fusion.patterns.graph.sizes import Size, at_most
from fx_fusion.patterns.norm.norms import Norms, find_norms, norm_at
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject, between, lost_rounding

_MOST_RESULTS = 3


@dataclass(frozen=True)
class _Piece:
    form: Rows[Element]
    norm: Node
    roots: tuple[Node, ...]  # a modulation, or the norm itself, for each result
    rounded: Rounded
    residual: ResidualMatch | None
    core: set[Node]
    operands: Operands

    @property
    def claims(self) -> tuple[Node, ...]:
        """What no other site may compute."""
        return (*self.roots, self.residual.total) if self.residual else self.roots


_Found = Site[AdaLN[View]] | Declined
_Pieces = list[tuple[Range, _Piece]]


def find_adaln(scan: Scan) -> list[_Found]:
    """If a site turns out to read a sum that an earlier one did not store, that one must."""
    norms = {norm: each for norm, each in scan.once(find_norms).items() if norm not in scan.claimed}
    finder = _Finder(
        scan, norms, must_store=set(scan.graph.nodes) if scan.precedes_autograd else ()
    )
    found = list(finder.sites())
    leaves = [leaf for site in found if isinstance(site, Site) for leaf in site.leaves]
    read = nodes.ancestors(leaves, lambda n: n.all_input_nodes if op(n) in nodes.MOVES else ())
    missed = finder.unstored.intersection(read)
    found = list(_Finder(scan, norms, missed).sites()) if missed else found
    scan.claimed.update(node for each in found for node in each.replaced)
    return found if scan.precedes_autograd else [*found, *_plain(finder.unmodulated(), found)]


def _plain(norms: Iterable[Node], found: Sequence[_Found]) -> Iterator[Declined]:
    """Rows for those that no site has, so that a report leaves out no norm."""
    sites = (each for each in found if isinstance(each, Site))
    inner = {node for site in sites for node in between(site.replaced, site.leaves)}
    reason = (
        "it has no modulation, rotation, gated sum or quantiser that a kernel could take with it"
    )
    for norm in (each for each in norms if each not in inner):
        yield Declined((Subject("norm", norm, nodes.shape(norm), is_optional=True),), reason)


class _Finder:
    def __init__(self, scan: Scan, norms: Norms, must_store: Container[Node]) -> None:
        self._norms, self._drains, self._must_store = norms, drains_by_value(scan), must_store
        self._for_training = scan.precedes_autograd
        self.unstored: set[Node] = set()
        # In training, what the caller could write before the backward, as no norm has saved it.
        ends = scan.graph.output_node().all_input_nodes if scan.precedes_autograd else ()
        self._writable = set(map(_storage, filter(nodes.is_tensor, ends)))
        self._norm_of: dict[Node, Node] = {}  # by modulation
        self._roots: dict[Node, list[Node]] = {}
        for norm, statistic in norms.items():
            modulations, is_read_plain = find_modulations(norm, statistic.rows.width)
            self._norm_of |= dict.fromkeys(modulations, norm)
            self._roots[norm] = modulations + [norm] * is_read_plain
        self._stops = {*norms, *self._norm_of}
        self._taken: set[Node] = set()  # roots and residual sums

    def sites(self) -> Iterator[_Found]:
        for norm, roots in self._roots.items():
            if 1 < len(roots) <= _MOST_RESULTS and self._taken.isdisjoint(roots):
                with trying("AdaLN with several results", norm):
                    ends = [list(resting_places(root, joins=False))[-1][1] for root in roots]
                    yield self._site(ends, norm)
            for root in roots:
                if root not in self._taken:
                    yield from self._site_around(root, norm)

    def unmodulated(self) -> list[Node]:
        return [norm for norm, roots in self._roots.items() if set(roots) <= {norm}]

    def _site_around(self, root: Node, norm: Node) -> Iterator[_Found]:
        obstacles = []
        for _, end in reversed(list(resting_places(root, joins=root is not norm))):
            try:
                yield self._site([end], norm)
                return
            except Unproved as obstacle:
                give_up("AdaLN", end, obstacle)
                obstacles.append(obstacle)
        if root is not norm:
            yield Declined.for_all(obstacles, Subject.of("modulate", root))

    def _site(self, ends: list[Node], norm: Node) -> _Found:
        """The site that yields all of `ends`, with its residual sum if that can be stored."""
        if any(nodes.shape(end) != nodes.shape(ends[0]) for end in ends):
            raise Unproved("its results differ in shape")
        ends = [self._as_drained(end) for end in ends]
        axes = rows_of_width(nodes.shape(ends[0]), self._norms[norm].rows.width)
        with trying("AdaLN with its residual sum", ends[0]):
            return self._assemble(ends, *self._describe(ends, axes, with_residual=True))
        return self._assemble(ends, *self._describe(ends, axes, with_residual=False))

    def _describe(
        self, ends: list[Node], axes: tuple[Axis, ...], with_residual: bool
    ) -> tuple[tuple[Axis, ...], _Pieces]:
        """Parts the tokens into frames where that makes an operand smaller."""
        if not 2 <= len(axes) <= 4:
            raise Limit("it has more than three dimensions in front of its channels")
        folds: list[Fold] = []
        coarse = in_pieces(
            axes, axes[-2:-1], lambda span: self._piece(ends, span, with_residual, folds)
        ).pieces
        for fold in folds:
            if fold.axis in axes[:-1] and len(coarse) == 1:
                with trying("AdaLN with one more axis", ends[0]):
                    finer = self._describe(ends, folded(axes, fold), with_residual)
                    fewer, more = _values(finer[1]), _values(coarse)
                    if len(finer[1]) == 1 and fewer != more and at_most(fewer, more):
                        return finer
        return axes, coarse

    def _piece(
        self, ends: list[Node], span: Range, with_residual: bool, folds: list[Fold]
    ) -> _Piece:
        widest = max((nodes.dtype(end) for end in ends), key=lambda dtype: dtype.itemsize)
        operands = Operands(widest, span.axes[-1], folds)
        roots, modulations, normed = [], [], []
        for end in ends:
            trail = follow(Element(end, span.index), self._stops)
            span.cut_where(trail)
            step, modulation = trail.end, Modulation[Element]()
            if step.node not in self._stops or step.node in self._taken or step.sign != 1:
                raise Unproved("it does not come from a free modulation or norm")
            roots.append(step.node)
            if step.node in self._norm_of:
                found = modulation_at(step, self._norm_of[step.node], operands)
                step, modulation = found.normed, found.modulation
            modulations.append(modulation)
            normed.append(step)
        element, *others = {step.element for step in normed}
        result = Step(element, rounded=roundings(*normed))
        match = norm_at(result, self._norms[element.node], operands)
        if others or match.reduced != {operands.channel}:
            raise Unproved("its results do not read one norm over the channels")

        span.cut_where(follow(match.x))
        residual = self._residual(match.x, match.norm, span, operands) if with_residual else None
        x = residual.x if residual else operands.activation(match.x, span.axes)
        form = Rows(x, match.norm, tuple(modulations), residual.residual if residual else None)
        core = {self._norms[element.node].node, *(residual.core if residual else ())}
        return _Piece(form, element.node, tuple(roots), match.rounded, residual, core, operands)

    def _may_save(self, x: Element) -> bool:
        return _storage(x.node) not in self._writable

    def _residual(
        self, x: Element, norm: Norm[Element], span: Range, operands: Operands
    ) -> ResidualMatch | None:
        with trying("residual sum", x.node):
            match = residual_at(x, span, self._norms, operands, self.unstored)
            own = nodes.dtype(match.x.node), operands.dtype
            is_free = match.total not in self._taken
            if self._for_training and not match.residual.is_plain:
                raise Unproved("the backward kernel takes no clamp, and one gate")
            has_eps = isinstance(norm.eps, Element)  # whose gradient would need the base
            if has_eps and not self._may_save(match.residual.base):
                raise Unproved("the backward would read a base that the caller may write")
            return match if is_free and not lost_rounding(match.chain[-1].rounded, *own) else None
        return None

    def _assemble(self, ends: list[Node], axes: tuple[Axis, ...], pieces: _Pieces) -> _Found:
        shape, dtypes = [axis.size for axis in axes], tuple(map(nodes.dtype, ends))
        leaves = [each.node for _, piece in pieces for each in tensors_of(piece.form)]
        outputs = list(self._stored_sums(pieces, shape, between(ends, leaves)))
        sum_dtype = _sum_dtype(outputs, pieces, dtypes)
        is_stored = outputs and all(each.keeps_strides for each in outputs)
        if self._for_training and not is_stored and any(piece.residual for _, piece in pieces):
            raise Unproved("the backward reads the sum, which is not to be stored as it lies")
        rows = (views.of_form(self._with_sources(piece), span.axes) for span, piece in pieces)
        drained = [self._drained(end, axes) for end in ends]
        sinks = tuple(each and each[1] for each in drained) if any(drained) else ()
        bases = [piece.form.residual.base for _, piece in pieces if piece.form.residual]
        may_save = self._for_training and bool(bases) and all(map(self._may_save, bases))
        form = AdaLN(tuple(rows), dtypes, sum_dtype, sinks, may_save)
        for number, stored in enumerate(form.outputs):
            if stored.kind == "value":
                outputs.append(Output.reshaped(ends[stored.value], number, shape))

        subjects = list(dict.fromkeys(each for _, piece in pieces for each in _subjects(piece)))
        core = {node for _, piece in pieces for node in piece.core}
        for number, drain in ((at, each[0]) for at, each in enumerate(drained) if each):
            outputs += drain.outputs(form.outputs, number, axes)
            subjects += drain.subjects
            core |= drain.core
        site = Site(form, tuple(outputs), tuple(subjects), frozenset(core))
        if not subjects or nodes.depends(site.leaves, site.replaced):
            raise Unproved("it is a plain norm, or an operand is computed from a result")
        self._taken.update(node for _, piece in pieces for node in piece.claims)
        self._writable -= {_storage(p.form.x.node) for _, p in pieces if not p.residual}
        return site.unless(_lost_rounding(pieces, sum_dtype, dtypes))

    def _with_sources(self, piece: _Piece) -> Rows[Element]:
        form, operands = piece.form, piece.operands
        if self._for_training:
            return form
        if form.residual:
            earlier = [(each, *source_at(each.branch, operands)) for each in form.residual.earlier]
            addends = tuple(Addend(branch, each.gates, source) for each, branch, source in earlier)
            form = replace(form, residual=replace(form.residual, earlier=addends))
        x, source = source_at(form.x, operands)
        return replace(form, x=x, source=source)

    def _as_drained(self, end: Node) -> Node:
        """The rounding of `end` that a drain takes, if nothing needs `end` as it is."""
        drain = self._drains.get(same_values(end))
        if drain is None or nodes.dtype(drain.value) == nodes.dtype(end):
            return end
        readers = nodes.consumers(end, lambda each: each in drain.inner and op(each) in nodes.MOVES)
        is_bypassed = all(each is drain.value or each in drain.inner for each in readers)
        return drain.value if is_bypassed and nodes.shape(drain.value) == nodes.shape(end) else end

    def _drained(self, end: Node, axes: Sequence[Axis]) -> tuple[Drain, Sink[View]] | None:
        drain = self._drains.get(value := same_values(end))
        if drain and drain.value is value and nodes.dtype(end) == nodes.dtype(value):
            with trying("sink of an AdaLN", end):
                keep = not drain.is_only_reader_of(end)
                return drain, drain.sink(axes, [axes[-1].size], keep=keep)
        return None

    def _stored_sums(
        self, pieces: _Pieces, shape: Sequence[Size], inner: set[Node]
    ) -> Iterator[Output]:
        """The nodes outside the site that the stored residual sum stands in for."""
        stored = [stored_nodes(p.residual, span, inner) if p.residual else [] for span, p in pieces]
        needed = [
            (p.residual, p.operands, each)
            for (_, p), each in zip(pieces, stored, strict=True)
            if each
        ]
        optional = [
            match.total
            for match, operands, targets in needed
            if match and match.total not in self._must_store
            if is_better_recomputed(match, targets, inner, operands)
        ]
        if len(optional) == len(needed):
            self.unstored.update(optional)
            return
        is_whole = len(pieces) == 1
        for (span, piece), targets in zip(pieces, stored, strict=True):
            if not piece.residual or not (is_whole or all(map(is_only_read, targets))):
                raise Unproved("its pieces cannot store their sums in one tensor")
            for node in targets:
                recipe = Recipe(shape)
                recipe.slice(len(shape) - 2, span.start, span.axes[-2].size)
                recipe.reshape(nodes.shape(node))
                yield Output(node, 0, tuple(recipe.ops), is_whole and views.is_row_major(node))


def _storage(node: Node) -> int:
    return storage_id(nodes.value(node))


def _sum_dtype(
    sums: list[Output], pieces: _Pieces, dtypes: Sequence[torch.dtype]
) -> torch.dtype | None:
    """The norm will read the sum as stored, which must not be a rounding of our own."""
    stored = {nodes.dtype(output.node) for output in sums}
    if len(stored) > 1:
        raise Unproved("its sums differ in dtype")
    for _, piece in pieces:
        added = stored - piece.residual.chain[-1].rounded if piece.residual else stored
        if any(lost_rounding(added, nodes.dtype(piece.form.x.node), each) for each in dtypes):
            raise Unproved("storing the sum would add a rounding")
    return next(iter(stored), None)


def _lost_rounding(
    pieces: _Pieces, sum_dtype: torch.dtype | None, dtypes: Sequence[torch.dtype]
) -> str | None:
    for (_, piece), dtype in itertools.product(pieces, dtypes):
        own = nodes.dtype(piece.form.x.node), sum_dtype or dtype, dtype
        if reason := lost_rounding(piece.rounded, *own):
            return reason
    return None


def _subjects(piece: _Piece) -> Iterator[Subject]:
    modulated = [root for root in piece.roots if root is not piece.norm]
    yield from (Subject.of("modulate", root) for root in modulated)
    if not modulated and piece.form.residual and piece.form.residual.gates:
        yield Subject.of("residual_norm", piece.norm)


def _values(pieces: _Pieces) -> Size:
    return sum(views.extent(each) for _, piece in pieces for each in tensors_of(piece.form))
