"""Each of these replaces a convolution by another. The bias becomes an addition behind it."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch.fx import Node

from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.filters.timing import times
from fx_fusion._fusions.fusion import Context, Fusion, Phase, register
from fx_fusion._fusions.timing import Untimed, card_of
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.convolutions.convolution import Convolution
from fx_fusion.patterns.convolutions.layers import convolutions, filter_symbols
from fx_fusion.patterns.filters.padding import filled_up, find_idle_taps, find_padding
from fx_fusion.patterns.filters.upsample import find_upsamples
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, prims
from fx_fusion.patterns.graph.sizes import Size
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Site, why_not_in

_Site = Site[Convolution]
_INPUT_STEPS, _OUTPUT_STEPS = (1, 64), (1, 32, 64)  # the multiples of channels that are tried
_CLEAR_GAIN = 0.85  # wider tensors also cost the kernels on either side


class _FilterFusion(Fusion[Convolution]):
    def why_not(self, site: _Site) -> str | None:
        result = nodes.value(site.replaced[0])
        if result.is_cuda and not torch.backends.cudnn.enabled:
            return "cuDNN is turned off"
        if not example_size(nodes.numel(site.replaced[0])):
            return "its sizes depend on data, and then Inductor does not keep the channels last"
        is_plain = torch.backends.cudnn.conv.fp32_precision != "tf32"  # type: ignore[attr-defined]
        if result.is_cuda and result.dtype == torch.float32 and is_plain:
            return "TF32 is turned off for convolutions, and then cuDNN prefers channels first"
        return why_not_in(result.dtype)

    def widths(self, site: _Site) -> Iterable[Size]:
        return filter_symbols(site.replaced[0])

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        form = sites[0].form
        result = self.convolve(sites[0], build.tensor(form.x), build.tensor(form.weight), build)
        if form.bias is None:
            return [result]
        shape = (*form.bias.shape, *[1] * len(form.stride))
        bias = build.call(aten.reshape.default, build.tensor(form.bias), shape)
        return [build.call(aten.add.Tensor, result, bias)]

    def convolve(self, site: _Site, x: Node, weight: Node, build: Builder) -> Node:
        return build.call(aten.convolution.default, x, weight, None, *site.form.options)


@register(Phase.TAPS, "conv_taps")
class TapsFusion(_FilterFusion):
    find = staticmethod(find_idle_taps)


@register(Phase.PADDING, "conv_padding")
class PaddingFusion(_FilterFusion):
    find = staticmethod(find_padding)

    def widths(self, site: _Site) -> Iterable[Size]:
        return {*super().widths(site), *filled_up(site.core)}


@register(Phase.UPSAMPLES, "conv_upsample")
class UpsampleFusion(_FilterFusion):
    """Twice the pixels through the taps `a, b, c` are the pixels through `c, b + c, a + b, a`,
    in a transposed convolution of stride 2. In a plane that is 16 products for 36."""

    find = staticmethod(find_upsamples)

    def why_slower(self, site: _Site, context: Context) -> str | None:
        form, result = site.form, nodes.value(site.replaced[0])
        outputs, inputs, *taps = form.weight.shape
        if all(each == 1 for each in taps):
            return "with a filter of one tap, it would save no product"
        if not card_of(result.device):
            return None
        area = (size * n for size, n in zip(form.x.shape[2:], form.repeats, strict=True))
        longer = (size + n - 1 for size, n in zip(taps, form.repeats, strict=True))
        direct = (*form.x.shape[:2], *area), form.weight.shape, form.options
        folded = form.x.shape, (inputs, outputs, *longer), _transposed(form).options
        try:
            before, after = times(result, [direct, folded])
        except Untimed as untimed:
            return str(untimed)
        return None if after < before else "on this card the folded filter was timed, and is slower"

    def convolve(self, site: _Site, x: Node, weight: Node, build: Builder) -> Node:
        dtype, dims = nodes.dtype(weight), range(2, nodes.value(weight).dim())
        weight = build.call(prims.convert_element_type.default, weight, torch.float32)
        weight = build.call(prims.rev.default, weight, list(dims))
        for behind, count in enumerate(reversed(site.form.repeats)):
            margins = ((0, 0) * behind + (at, count - 1 - at) for at in range(count))
            shifted = [build.call(aten.constant_pad_nd.default, weight, each) for each in margins]
            weight = functools.reduce(functools.partial(build.call, aten.add.Tensor), shifted)
        weight = build.call(prims.convert_element_type.default, weight, dtype)
        weight = build.call(aten.permute.default, weight, (1, 0, *dims))
        x, weight = map(build.channels_last, (x, weight))  # as it was timed
        options = _transposed(site.form).options
        return build.call(aten.convolution.default, x, weight, None, *options)


def _transposed(form: Convolution) -> Convolution:
    pairs = zip(form.weight.shape[2:], form.padding, strict=True)
    padding = tuple(taps - 1 - own for taps, own in pairs)
    return replace(form, stride=form.repeats, padding=padding, transposed=True)


@register(Phase.WIDTHS, "conv_widening")
class WideningFusion(_FilterFusion):
    """In three dimensions, cuDNN has its fast kernels only for some numbers of channels."""

    def find(self, scan: Scan) -> Iterable[_Site]:
        for layer in convolutions(scan):
            form = Convolution.of(layer)
            has_depth = len(form.stride) == 3 and not (form.is_by_frame or form.transposed)
            is_fixed = all(isinstance(size, int) for size in form.weight.shape)
            if has_depth and is_fixed and len(_widths(form)) > 1:
                yield form.site("conv_widening", layer)

    def why_slower(self, site: _Site, context: Context) -> str | None:
        if not card_of(nodes.value(site.replaced[0]).device):
            return "only timing on a GPU shows whether more channels are faster"
        try:
            is_wider = _fastest_widths(site) != site.form.weight.shape[:2]
        except Untimed as untimed:
            return str(untimed)
        return None if is_wider else "on this card more channels were timed, and gain too little"

    def convolve(self, site: _Site, x: Node, weight: Node, build: Builder) -> Node:
        (outputs, inputs), own = _fastest_widths(site), site.form.weight.shape
        more = (0, 0) * 3 + (0, inputs - own[1])
        x = build.call(aten.constant_pad_nd.default, x, more)
        weight = build.call(aten.constant_pad_nd.default, weight, (*more, 0, outputs - own[0]))
        x, weight = map(build.channels_last, (x, weight))  # as it was timed
        result = super().convolve(site, x, weight, build)
        return build.call(aten.slice.Tensor, result, 1, 0, own[0])


def _widths(form: Convolution) -> list[tuple[int, ...]]:
    """The output and input channels to choose from, beginning with its own."""
    pairs = zip(form.weight.shape, (_OUTPUT_STEPS, _INPUT_STEPS), strict=False)
    return sorted(itertools.product(*({n + -n % step for step in steps} for n, steps in pairs)))


def _fastest_widths(site: _Site) -> tuple[int, ...]:
    form = site.form
    (images, _, *area), taps, choices = form.x.shape, form.weight.shape[2:], _widths(form)
    calls = [((images, each[1], *area), (*each, *taps), form.options) for each in choices]
    took = times(nodes.value(site.replaced[0]), calls)
    # The narrowest that no other is clearly faster than.
    return next(x for x, own in zip(choices, took, strict=True) if min(took) > _CLEAR_GAIN * own)


@register(Phase.LAYOUTS, "conv_layout")
class LayoutFusion(_FilterFusion):
    """Channels last, which cuDNN would otherwise transpose to and from."""

    def find(self, scan: Scan) -> Iterable[_Site]:
        return (Convolution.of(each).site("conv_layout", each) for each in convolutions(scan))

    def convolve(self, site: _Site, x: Node, weight: Node, build: Builder) -> Node:
        form, x = site.form, build.channels_last(x)
        if not form.is_by_frame:
            return super().convolve(site, x, build.channels_last(weight), build)
        images, channels, frames, *area = form.x.shape
        x = _regrouped(x, (images * frames, *area, channels), build)
        weight = build.channels_last(build.call(aten.select.int, weight, 2, 0))
        options = (each[1:] if isinstance(each, tuple) else each for each in form.options)
        result = build.call(aten.convolution.default, x, weight, None, *options)
        _, outputs, *sizes = nodes.shape(site.replaced[0])
        return _regrouped(result, (images, *sizes, outputs), build)


def _regrouped(x: Node, shape: Sequence[Size], build: Builder) -> Node:
    """Reshapes the pixels of a channels-last tensor. `shape` ends with the channels."""
    rows = build.call(aten.permute.default, x, (0, *range(2, nodes.value(x).dim()), 1))
    rows, last = build.call(aten.reshape.default, rows, shape), len(shape) - 1
    return build.call(aten.permute.default, rows, (0, last, *range(1, last)))
