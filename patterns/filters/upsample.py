"""A nearest upsample in front of a convolution."""

from collections.abc import Iterator
from dataclasses import replace

from fx_fusion._torch.graphs import argument
from fx_fusion.patterns.algebra.unproved import trying
from fx_fusion.patterns.algebra.views import View
from fx_fusion.patterns.convolutions.convolution import Convolution, before_casts
from fx_fusion.patterns.convolutions.layers import GATHERS, convolutions
from fx_fusion.patterns.convolutions.positions import Spread, spreads_of
from fx_fusion.patterns.graph.nodes import op
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Site


def find_upsamples(scan: Scan) -> Iterator[Site[Convolution] | Declined]:
    for layer in convolutions(scan):
        form, spreads = Convolution.of(layer), {}
        if op((gathered := before_casts(form.x)).node) in GATHERS:
            with trying("upsample", gathered.node):
                spreads = spreads_of(gathered.node)
        if spreads and min(spreads) >= 2 and all(x.kind == "repeat" for x in spreads.values()):
            x = replace(View.whole(argument(gathered.node, "self")), ops=gathered.ops)
            dims = range(2, len(x.shape))
            repeats = tuple(spreads.get(dim, Spread("repeat")).factor for dim in dims)
            site = replace(form, x=x, repeats=repeats).site("conv_upsample", layer, [gathered.node])
            yield site.unless(_why_not(form))


def _why_not(form: Convolution) -> str | None:
    if form.transposed or set(form.stride + form.dilation) != {1}:
        return "its convolution is strided, dilated or transposed"
    taps = form.weight.shape[2:]
    if not all(isinstance(n, int) and own < n for own, n in zip(form.padding, taps, strict=True)):
        return "its padding is as wide as its filter"
    return None
