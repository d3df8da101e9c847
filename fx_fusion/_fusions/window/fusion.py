"""A GroupNorm's moments, and then the window of each convolution."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from fx_fusion._forms import codec
from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._forms.form import Field, Role, map_tensors
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import F, Phase, register
from fx_fusion._fusions.kernel import KernelFusion, launch
from fx_fusion._fusions.window import moments
from fx_fusion._fusions.window.form import Border, Frames, Moments, PixelOp, Pixels, Window
from fx_fusion._fusions.window.op import MOST_BORDER, conv_window
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.sizes import Size, product
from fx_fusion.patterns.sites.site import Output, Site
from fx_fusion.patterns.window.chains import lies_in_memory
from fx_fusion.patterns.window.finder import find_windows
from fx_fusion.patterns.window.moments import Variance, find_moments

_VALUES_IN_A_RUN = 16384  # at least, so that a block does more than start and end


class _PixelFusion(KernelFusion[F]):
    def widths(self, site: Site[F]) -> Iterable[Size]:
        return ()  # the filters have fixed the channels

    def tensors(self, form: Any, build: Builder) -> Any:
        def node_of(view: View, field: Field) -> Node:
            if field.role is Role.INPUT:
                _store(view, build)
            is_large = len(view.shape) > 1 and any(size != 1 for size in view.shape[-4:-1])
            return self.rows(view, build) if is_large else build.tensor(view)

        return map_tensors(form, node_of)


def _store(x: View, build: Builder) -> None:
    """Has Inductor store an input that it computes with the channels last, for all its readers."""
    node = build.current(x.node)
    shape = nodes.shape(node)
    is_a_grid = len(shape) in (4, 5) and shape[1] == x.shape[-1]
    if is_a_grid and nodes.is_elementwise(node) and not lies_in_memory(node):
        readers, anchor, build.anchor = tuple(node.users), build.anchor, node.next
        if (copy := build.channels_last(node)) is not node:
            build.replace(Output(node, 0, readers=readers, is_copied=True), copy)
            build.successors[x.node] = copy
        build.anchor = anchor


@register(Phase.MOMENTS, "group_moments")
class MomentsFusion(_PixelFusion[Variance]):
    find = staticmethod(find_moments)

    def row_width(self, form: Variance) -> int:
        return form.pixels.x.shape[-1]

    def why_not(self, site: Site[Variance]) -> str | None:
        channels = self.row_width(site.form)
        most = moments.most_channels(nodes.dtype(site.form.pixels.x.node), channels)
        too_wide = f"it has {channels} channels, and the limit is {most}"
        return too_wide if channels > most else super().why_not(site)

    def emit(self, sites: Sequence[Site[Variance]], build: Builder) -> list[Node]:
        form = sites[0].form
        pixels = self.tensors(form.pixels, build)
        partial, *kept = launch(Moments(pixels, form.groups, _runs(form.pixels.x.shape)), build)
        return [*_merged(partial, form.correction, build), *kept]

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        form = Moments(Pixels(x := draw(2, 1, 5, 7, 320)), groups=32, runs=3)
        return moments.group_moments(*codec.arguments(form))[0].to(x.dtype) / 64


def _runs(shape: Sequence[Size]) -> int:
    """Enough to fill the card. Symbolic sizes get as many as a large picture would."""
    most = math.ceil(moments.MOST_RUNS / max(1, example_size(shape[0])))
    values = product(shape[1:])
    return min(most, math.ceil(values / _VALUES_IN_A_RUN)) if isinstance(values, int) else most


def _merged(partial: Node, correction: float, build: Builder) -> tuple[Node, Node]:
    """The variance and the mean over all runs. Inductor makes one small kernel of this."""
    add, sub, mul, div = (
        functools.partial(build.call, op.Tensor) for op in (aten.add, aten.sub, aten.mul, aten.div)
    )

    def total(x: Node) -> Node:
        return build.call(aten.sum.dim_IntList, x, [-1], True)

    counts, means, squares = (build.call(aten.select.int, partial, 2, at) for at in range(3))
    first, count = build.call(aten.slice.Tensor, means, 2, 0, 1), total(counts)
    mean = sub(first, div(total(mul(counts, sub(first, means))), count))
    distances = sub(means, mean)
    spread = total(add(squares, mul(mul(counts, distances), distances)))
    return div(spread, sub(count, correction) if correction else count), mean


@register(Phase.WINDOWS, "conv_window")
class WindowFusion(_PixelFusion[Window[View]]):
    find = staticmethod(find_windows)

    def row_width(self, form: Window[View]) -> int:
        return form.pieces[0].pixels.x.shape[-1] + form.zeros

    def why_not(self, site: Site[Window[View]]) -> str | None:
        widest = max(size for each in site.form.borders for size in (each.before, each.after))
        too_wide = f"a border has {widest} pixels, and the limit is {MOST_BORDER}"
        return too_wide if widest > MOST_BORDER else super().why_not(site)

    def emit(self, sites: Sequence[Site[Window[View]]], build: Builder) -> list[Node]:
        def piece_of(piece: Frames[View]) -> Frames[Node]:
            if piece == Frames(Pixels(piece.pixels.x)):  # the kernel transposes these itself
                return Frames(Pixels(build.tensor(piece.pixels.x)))
            return self.tensors(piece, build)

        form: Any = sites[0].form
        return launch(replace(form, pieces=tuple(map(piece_of, form.pieces))), build)

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        x, cache, bias = draw(2, 3, 5, 7, 96), draw(2, 96, 2, 5, 7).movedim(1, -1), draw(96)
        pixels = Pixels(x, (PixelOp("plus", Coefficient((bias,))),))
        pieces = Frames(Pixels(cache)), Frames(pixels, Norm("rms", 1e-6), function="silu")
        form = Window(pieces, x.dtype, (Border(), *[Border(1, 1, "reflect")] * 2), zeros=32)
        return conv_window(*codec.arguments(form))[0]
