"""A wide convolution goes by Winograd's algorithm, where timing shows that it pays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx import Node

from fx_fusion._fusions import timing
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Phase, register
from fx_fusion._fusions.kernel import KernelFusion
from fx_fusion._fusions.timing import Untimed, card_of
from fx_fusion._fusions.winograd import slabs, steps
from fx_fusion._fusions.winograd.op import convolve, direct, is_accurate, winograd
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.sites.site import Site
from fx_fusion.patterns.winograd.finder import Wide, find_wide

_Site = Site[Wide]
_CLEAR_GAIN = 0.95
_TURNS = 2
_HOST_MS = 0.2  # that its launches take, which a shorter layer would wait for


@register(Phase.PRODUCTS, "conv_winograd")
class WinogradFusion(KernelFusion[Wide]):
    find = staticmethod(find_wide)
    widest_row = steps.MOST_CHANNELS

    def row_width(self, form: Wide) -> int:
        return form.weight.shape[1]

    def why_not(self, site: _Site) -> str | None:
        if any(count % steps.VECTOR for count in site.form.weight.shape[:2]):
            return f"its channels are no multiple of {steps.VECTOR}"
        return super().why_not(site)

    def widths(self, site: _Site) -> Iterable[Size]:
        return ()

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        # Small whole numbers, whose products and sums are exact either way.
        x, weight = (draw(4, 64, 3, n, n).sign().bfloat16() for n in (5, 3))
        return winograd(x, weight, [1, 1, 1], 100)

    def why_slower(self, site: _Site, context: Context) -> str | None:
        form, result = site.form, nodes.value(site.replaced[0])
        shapes = form.x.shape, form.weight.shape, nodes.shape(site.replaced[0])
        x, taps, out = (tuple(map(example_size, each)) for each in shapes)
        if all(out) and slabs.lines_in(form.room, x, taps, out) < 1:
            return "its planes would take more memory than Inductor needs"
        if not is_accurate():
            return "allow_fp16_accumulation is set, and its matmuls would lose accuracy"
        if not card_of(result.device):
            return "only timing on a GPU shows whether fewer products are faster"
        try:
            before, after = _times(result, (x, taps), form.padding, form.room)
        except Untimed as untimed:
            return str(untimed)
        except steps.Refused:
            return "NVRTC or the driver refuses its kernels"
        pays = max(after, _HOST_MS) < _CLEAR_GAIN * before
        return None if pays else "on this card Winograd's form was timed, and gains too little"

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        form = sites[0].form
        x, weight = (build.channels_last(build.tensor(each)) for each in (form.x, form.weight))
        return [build.call(winograd, x, weight, form.padding, form.room)]


def _times(like: Tensor, *case: Any) -> tuple[float, float]:
    """Milliseconds of the direct convolution, and of ours."""
    took = timing.times(_in_turns, like.device, like.dtype, *case)
    return sum(took[::2]) / _TURNS, sum(took[1::2]) / _TURNS


def _in_turns(
    draw: Callable[..., Tensor], shapes: Any, padding: tuple[int, ...], room: float
) -> Iterator[Callable[[], Any]]:
    x, weight = (draw(count, *area, channels).movedim(-1, 1) for count, channels, *area in shapes)
    both = partial(direct, x, weight, padding), partial(convolve, x, weight, padding, room)
    yield from map(timing.queued_ahead, both * _TURNS)
