"""Zeros around a convolution's input.

One frame, `pad(x, (1, 1, 1, 1, 2, 0))` and a filter of 3×3×3 come to the filter's last 3×3, with
a padding of its own and no padded copy.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch.fx import Node

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.views import Recipe, View
from fx_fusion.patterns.convolutions.convolution import Convolution, before_casts
from fx_fusion.patterns.convolutions.layers import convolutions
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, as_size, at_most
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site

Margins = list[tuple[Size, Size]]  # the zeros before and after each dimension of the picture


def find_idle_taps(scan: Scan) -> Iterator[Site[Convolution]]:
    for layer, form, x, margins, pads in _padded(scan):
        weight, padding = Recipe(form.weight.shape), list(form.padding)
        for dim, (before, after) in enumerate(margins):
            before, after = before + padding[dim], after + padding[dim]
            size, taps, step = x.shape[2 + dim], weight.shape[2 + dim], form.dilation[dim]
            if not all(isinstance(each, int) for each in (before, after, size, taps)):
                continue
            reach = (nodes.shape(layer)[2 + dim] - 1) * form.stride[dim]
            live = [tap for tap in range(taps) if -reach <= tap * step - before < size]
            if not live or len(live) == taps:
                continue
            left = before - live[0] * step, after - (taps - 1 - live[-1]) * step
            if min(left) >= 0:
                weight.slice(2 + dim, live[0], len(live))
                margins[dim], padding[dim] = left, 0
        if weight.ops:
            taken = View(form.weight.node, tuple(weight.ops), weight.shape)
            fewer = replace(form, x=_with(x, margins), weight=taken, padding=tuple(padding))
            yield fewer.site("conv_taps", layer, pads)


def find_padding(scan: Scan) -> Iterator[Site[Convolution]]:
    """A convolution pads both sides alike, so any excess on one side stays."""
    for layer, form, x, margins, pads in _padded(scan):
        own = [min(pair) if all(isinstance(n, int) for n in pair) else 0 for pair in margins]
        if any(own):
            rest = [(a - each, b - each) for (a, b), each in zip(margins, own, strict=True)]
            padding = tuple(map(sum, zip(form.padding, own, strict=True)))
            yield replace(form, x=_with(x, rest), padding=padding).site("conv_padding", layer, pads)


def filled_up(pads: Iterable[Node]) -> Iterator[Size]:
    """Each `n` of an amount such as `2 - n`. That fills up a short cache, and has few values."""
    for amount in (as_size(each) for pad in pads for each in argument(pad, "pad")):
        for symbol in () if isinstance(amount, int) else amount.free_symbols:
            if isinstance(as_size(amount + symbol), int):
                yield symbol


def _padded(scan: Scan) -> Iterator[tuple[Node, Convolution, View, Margins, list[Node]]]:
    """Each convolution, with its input before all padding with zeros, and the nodes of that."""
    for layer in convolutions(scan):
        form = Convolution.of(layer)
        x, pads, margins = form.x, [], [(0, 0)] * len(form.stride)
        while more := _zeros((pad := before_casts(x)).node, len(margins)):
            pads.append(pad.node)
            x = replace(View.whole(argument(pad.node, "self")), ops=pad.ops)
            margins = [(a + c, b + d) for (a, b), (c, d) in zip(margins, more, strict=True)]
        if not form.transposed and 0 not in x.shape:
            yield layer, form, x, margins, pads


def _zeros(node: Node, dims: int) -> Margins | None:
    if op(node) is not aten.constant_pad_nd or argument(node, "value") != 0:
        return None
    amounts = [*map(as_size, argument(node, "pad")), *[0] * 2 * dims]
    if any(each != 0 for each in amounts[2 * dims :]) or not all(at_most(0, n) for n in amounts):
        return None
    return [(amounts[2 * at], amounts[2 * at + 1]) for at in reversed(range(dims))]


def _with(x: View, margins: Sequence[tuple[Size, Size]]) -> View:
    amounts = tuple(each for pair in reversed(margins) for each in pair)
    if all(each == 0 for each in amounts):
        return x
    sizes = (as_size(size + sum(pair)) for size, pair in zip(x.shape[2:], margins, strict=True))
    return View(
        x.node, (*x.ops, (aten.constant_pad_nd.default, (amounts,))), (*x.shape[:2], *sizes)
    )
