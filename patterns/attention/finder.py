"""Long attention whose number of keys may be no multiple of cuDNN's tile."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from torch.fx import Node

from fx_fusion._forms.form import Form, T
from fx_fusion._torch.graphs import Stage, argument, example_size, memory_order
from fx_fusion.patterns.algebra.views import View, is_dense
from fx_fusion.patterns.graph import nodes
from fx_fusion.patterns.graph.nodes import aten, op
from fx_fusion.patterns.graph.sizes import Size, product, quotient
from fx_fusion.patterns.sites.scan import Scan
from fx_fusion.patterns.sites.site import Declined, Output, Site, Subject

KEYS_IN_A_TILE = 128
TOKENS_FIRST: tuple[int, ...] = 0, 2, 1, 3
# Below these, a split could not win back its launches, and nothing is timed.
FEWEST_KEYS, FEWEST_SCORES = 2048, 2**28
# The CPU's stands in for cuDNN's, in reports and tests.
_OPS = aten._scaled_dot_product_cudnn_attention, aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(frozen=True)
class Attention(Form, Generic[T], stored=False):
    """Of `[batch, heads, tokens, channels]`. Its result has these dimensions in `order`."""

    q: T
    k: T
    v: T
    scale: float | None
    order: tuple[int, ...]


def are_aligned(keys: Size) -> bool:
    return quotient(keys, KEYS_IN_A_TILE) is not None


def find_attention(scan: Scan) -> Iterator[Site[Attention[View]] | Declined]:
    for call in () if scan.precedes_autograd else scan.graph.nodes:
        if op(call) in _OPS and call.users and _is_long_and_ragged(call):
            results = [x for x in call.users if op(x) is operator.getitem and x.args[1] == 0]
            subjects = (
                Subject("attention_split", min(call.users), nodes.shape(argument(call, "key"))),
            )
            if reason := _why_not(call, results, scan.stage):
                yield Declined(subjects, reason)
            else:
                yield _site(call, results[0], subjects)


def _is_long_and_ragged(call: Node) -> bool:
    (*queries, _), keys = (
        nodes.shape(argument(call, "query")),
        nodes.shape(argument(call, "key"))[2],
    )
    is_long = example_size(keys) >= FEWEST_KEYS
    return (
        is_long
        and example_size(product([*queries, keys])) >= FEWEST_SCORES
        and not are_aligned(keys)
    )


def _why_not(call: Node, results: list[Node], stage: Stage) -> str | None:
    if argument(call, "attn_bias") is not None or argument(call, "attn_mask") is not None:
        return "it has a mask"
    if argument(call, "is_causal"):
        return "it is causal"
    if argument(call, "dropout_p"):
        return "it has dropout"
    if stage is not Stage.INFERENCE:
        return "its graph computes gradients, and the split is for inference"
    if len(results) != 1 or len(call.users) != 1:
        return "its log-sum-exp, or another of its results, is read too"
    return "its scale is symbolic" if isinstance(argument(call, "scale"), Node) else None


def _site(call: Node, result: Node, subjects: tuple[Subject, ...]) -> Site[Attention[View]]:
    """If every reader puts the tokens first, the merge does that for them."""
    readers = nodes.readers(result)
    if readers and all(
        op(x) is aten.permute and tuple(argument(x, "dims")) == TOKENS_FIRST for x in readers
    ):
        order = TOKENS_FIRST
        outputs = tuple(Output.reshaped(each, 0, nodes.shape(each)) for each in readers)
    else:
        order = (*(dim for dim in memory_order(nodes.value(result)) if dim != 3), 3)
        back = ((aten.permute.default, (tuple(map(order.index, range(4))),)),)
        outputs = (Output(result, 0, back, keeps_strides=is_dense(result, order)),)
    q, k, v = (View.whole(argument(call, name)) for name in ("query", "key", "value"))
    form = Attention(q, k, v, argument(call, "scale"), order)
    return Site(form, outputs, subjects)
