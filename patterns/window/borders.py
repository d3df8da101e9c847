"""Takes a convolution's input apart, from the outside in, down to the frames that are new.

    pad(cat([cache, frames], 2), (1, 1, 1, 1), mode="reflect")

has a border in height and in width, and one earlier piece.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from fx_fusion._fusions.window.form import Border
from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.elements import Element
from fx_fusion.patterns.algebra.index import Index, flatten, frame
from fx_fusion.patterns.algebra.trails import follow
from fx_fusion.patterns.algebra.unproved import Unproved, trying
from fx_fusion.patterns.algebra.views import Op, Recipe
from fx_fusion.patterns.convolutions.layers import GATHERS, root_before
from fx_fusion.patterns.convolutions.positions import spreads_of
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op, prims
from fx_fusion.patterns.graph.sizes import Size, as_size
from fx_fusion.patterns.sites.site import Output

_TIME = -3  # dimensions count from the last, so that pictures and clips agree
_MOST_PIECES = 4
_REPEATS = (aten.repeat, aten.expand, aten.slice, aten.unsqueeze)


@dataclass
class Surroundings:
    """What lies around `frames` in `window`. `parts` has where each node on the way starts."""

    window: Node
    frames: Node
    borders: dict[int, Border] = field(default_factory=dict)
    fill: float | None = None
    zeros: int = 0
    earlier: list[Node] = field(default_factory=list)
    later: list[Node] = field(default_factory=list)
    starts: dict[int, Size] = field(default_factory=dict)
    parts: dict[Node, dict[int, Size]] = field(default_factory=dict)

    @staticmethod
    def of(window: Node) -> Surroundings:
        found = Surroundings(window, window)
        with trying("border", window):
            while True:
                found.parts[found.frames] = dict(found.starts)
                found.frames = found.open(found.frames)
        return found

    def outputs(self) -> list[Output]:
        """The window, and those of its parts that have other readers, such as the next cache."""
        dtype = nodes.dtype(self.window)
        shared = [x for x in self.parts if len(nodes.readers(x)) > 1 and nodes.dtype(x) == dtype]
        parts = [Output(x, 0, self._cut(x), is_copied=True) for x in shared if x is not self.window]
        return [*reversed(parts), Output(self.window, 0, self._cut(self.window), is_copied=True)]

    def _cut(self, part: Node) -> tuple[Op, ...]:
        images, channels, *area = nodes.shape(self.window)
        recipe, rank = Recipe((images, *[1] * (3 - len(area)), *area, channels)), 2 + len(area)
        recipe.reshape((images, *area, channels))
        recipe.ops.append((aten.permute.default, ((0, rank - 1, *range(1, rank - 1)),)))
        recipe.shape = nodes.shape(self.window)
        for dim, size in enumerate(nodes.shape(part)):
            recipe.slice(dim, self.parts[part].get(dim - rank, 0), size)
        return tuple(recipe.ops)

    def open(self, node: Node) -> Node:
        """Changes nothing unless it succeeds."""
        source = node.all_input_nodes[0] if node.all_input_nodes else node
        if not nodes.is_real(source) or nodes.dtype(source) == torch.float64:
            raise Unproved("it is made from no float")
        if not nodes.covers(nodes.dtype(node), nodes.dtype(self.window)):
            raise Unproved("it rounds more coarsely than the window")
        if op(node) in (aten.clone, prims.convert_element_type):
            return source
        if op(node) is aten.cat:
            return self._open_cat(node)
        if op(node) is aten.constant_pad_nd:
            self._open_pad(node)
        elif op(node) in GATHERS:
            rank, spreads = nodes.value(node).dim(), spreads_of(node).items()
            if any(each.kind == "repeat" for _, each in spreads):
                raise Unproved("it is an upsample")
            self._add({d - rank: Border(x.before, x.after, x.kind) for d, x in spreads})  # type: ignore[arg-type]
        else:
            raise Unproved("it adds no border")
        return source

    def _open_pad(self, pad: Node) -> None:
        amounts, fill = [*map(as_size, argument(pad, "pad"))], argument(pad, "value")
        if not all(isinstance(each, int) and each >= 0 for each in amounts):
            raise Unproved("it crops, or its amounts are symbolic")
        pairs = enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1)
        borders = {-at: Border(*pair) for at, pair in pairs if any(pair)}
        more = borders.pop(1 - nodes.value(pad).dim(), Border())
        if type(fill) not in (int, float) or not math.isfinite(fill):
            raise Unproved("its value is no finite number")
        is_outermost = not (self.borders or self.earlier or self.later)
        if more.before or (more.after and (fill != 0 or not is_outermost)):
            raise Unproved("its new channels are not zeros behind all others")
        if borders and self.fill not in (None, fill):
            raise Unproved("two borders have different values")
        self._add(borders)
        self.zeros, self.fill = self.zeros + more.after, float(fill) if borders else self.fill

    def _add(self, borders: dict[int, Border]) -> None:
        first = 2 - nodes.value(self.window).dim()
        if any(dim < first or dim in self.borders for dim in borders):
            raise Unproved("it pads a dimension twice, or one that is not of the picture")
        if borders and (self.earlier or self.later):
            raise Unproved("only one of the pieces has this border")
        self.borders |= borders
        for dim, border in borders.items():
            self.starts[dim] = self.starts.get(dim, 0) + border.before

    def _open_cat(self, cat: Node) -> Node:
        rank = nodes.value(cat).dim()
        dim = argument(cat, "dim") % rank - rank
        parts = [each for each in argument(cat, "tensors") if nodes.numel(each) != 0]
        if not all(nodes.is_real(x) and nodes.dtype(x) == nodes.dtype(cat) for x in parts):
            raise Unproved("its parts have other dtypes")
        for at in sorted(range(len(parts)), key=lambda at: op(parts[at]) in _REPEATS):
            main, sides = parts[at], (parts[:at], parts[at + 1 :])
            edges = zip(sides, (0, nodes.shape(main)[dim] - 1), strict=True)
            if all(_repeats(x, main, dim, edge) for side, edge in edges for x in side):
                before, after = (_length(side, dim) for side in sides)
                if isinstance(before, int) and isinstance(after, int):
                    self._add({dim: Border(before, after, "replicate")})
                    return main
        normed = [(root, at) for at, part in enumerate(parts) if (root := root_before(part))]
        is_mirrored = self.borders.get(_TIME, Border()).kind == "reflect"
        if (rank, dim) != (5, _TIME) or not normed or is_mirrored:
            raise Unproved("it joins no frames, or a border reaches across them")
        if len(parts) + len(self.earlier) + len(self.later) > _MOST_PIECES:
            raise Unproved("it has too many parts")
        _, at = max(normed)
        self.earlier, self.later = self.earlier + parts[:at], parts[at + 1 :] + self.later
        self.starts[dim] = as_size(self.starts.get(dim, 0) + _length(parts[:at], dim))
        return parts[at]


def _length(parts: list[Node], dim: int) -> Size:
    return as_size(sum(nodes.shape(part)[dim] for part in parts))


def _repeats(part: Node, main: Node, dim: int, edge: Size) -> bool:
    """Whether all of `part` along `dim` is `main` at `edge`."""
    axes = frame(nodes.shape(part))
    places = [Index.of(axis) for axis in axes]
    places[dim] = Index(as_size(edge))
    shown = follow(Element(main, flatten(places, nodes.shape(main)))).exact
    return not set(shown).isdisjoint(follow(Element(part, Index.over(axes))).exact)
