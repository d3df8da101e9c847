"""cuDNN is slower by nearly a tenth if the keys fill no whole tiles, so the last few go apart."""

import operator
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor
from torch.fx import Node

from fx_fusion._forms import codec
from fx_fusion._forms.common import Blend
from fx_fusion._fusions.attention import timing
from fx_fusion._fusions.attention.form import AttentionMerge
from fx_fusion._fusions.attention.merge import attention_merge
from fx_fusion._fusions.attention.parts import attention_parts
from fx_fusion._fusions.builder import Builder
from fx_fusion._fusions.fusion import Context, Phase, register
from fx_fusion._fusions.kernel import KernelFusion, launch
from fx_fusion._fusions.timing import Untimed, card_of
from fx_fusion._library.checks import MOST_CHANNELS
from fx_fusion._torch.attention import lower_as_attention
from fx_fusion._torch.graphs import example_size
from fx_fusion.patterns.algebra.views import View, is_dense
from fx_fusion.patterns.attention.finder import TOKENS_FIRST, Attention, find_attention
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten
from fx_fusion.patterns.graph.sizes import Size, product
from fx_fusion.patterns.sites.site import Site

_Site = Site[Attention[View]]


@register(Phase.LAYERS, "attention_split")
class SplitFusion(KernelFusion[Attention[View]]):
    find = staticmethod(find_attention)

    def row_width(self, form: Attention[View]) -> int:
        return example_size(form.v.shape[-1])

    def widths(self, site: _Site) -> Iterable[Size]:
        return ()

    def example(self, draw: Callable[..., Tensor]) -> Tensor:
        blend = Blend(draw(2, 33, 3072), draw(2, 33, 24).float(), draw(2, 33, 24).float())
        return attention_merge(*codec.arguments(AttentionMerge(draw(2, 33, 3072), blend)))[0]

    def why_slower(self, site: _Site, context: Context) -> str | None:
        if not card_of(nodes.value(site.replaced[0]).device):
            return "only timing on a GPU shows whether a split of the keys is faster"
        try:
            pays = _fewest_keys(site) <= example_size(site.form.k.shape[2])
        except Untimed as untimed:
            return str(untimed)
        return None if pays else "on this card a split of the keys was timed, and gains too little"

    def emit(self, sites: Sequence[_Site], build: Builder) -> list[Node]:
        form, fewest = sites[0].form, _fewest_keys(sites[0])
        qkv = map(build.tensor, (form.q, form.k, form.v))
        call = build.call(attention_parts, *qkv, form.scale, fewest)
        lower_as_attention(call)
        # torch takes the old call for a random one, and would keep it.
        build.spare.update(sites[0].subjects[0].node.all_input_nodes)
        parts = [build.call(operator.getitem, call, at) for at in range(4)]
        parts = [build.call(aten.permute.default, each, form.order) for each in parts]
        shape = nodes.shape(parts[0])
        if form.order == TOKENS_FIRST and _has_rows_of_all_heads(parts[0]):
            # That is how the next layer reads it, and its kernel may take over the merge.
            rows = ((*shape[:2], product(nodes.shape(each)[2:])) for each in parts)
            parts = [build.call(aten.reshape.default, *x) for x in zip(parts, rows, strict=True)]
        (merged,) = launch(AttentionMerge(parts[0], Blend(*parts[1:])), build)
        return [build.call(aten.reshape.default, merged, shape)]


def _fewest_keys(site: _Site) -> int:
    return timing.fewest_keys(site.form, nodes.value(site.replaced[0]))


def _has_rows_of_all_heads(x: Node) -> bool:
    width = product(nodes.shape(x)[2:])
    return isinstance(width, int) and width <= MOST_CHANNELS and is_dense(x, range(4))
