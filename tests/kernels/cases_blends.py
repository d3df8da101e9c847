"""The merge of two attentions: on its own, and as the source of other kernels."""

import cases_forms
import eager_quantisers as eager
import torch
from cases_forms import modulation, read
from cases_sinks import maker, run_activation
from torch import bfloat16, float16, float32

from fx_fusion._forms import codec
from fx_fusion._forms.common import Blend, Norm, Source
from fx_fusion._fusions.activation.form import Columns
from fx_fusion._fusions.adaln.form import AdaLN, Rows
from fx_fusion._fusions.attention.form import AttentionMerge
from fx_fusion._fusions.norm_rope.form import Heads, Joined, NormRope


def parts(new, shape, runs, dtype=bfloat16, lay="dense"):
    """With rows where either part, or both, have no keys, and one that is NaN."""
    x, other = (new(*shape, dtype=dtype, lay=lay) for _ in range(2))
    own_log, other_log = (new(*shape[:-1], runs, dtype=float32, lay="transposed") for _ in range(2))
    own_log.mul_(4)
    own_log[0, 0], own_log[0, 1], own_log[0, 3], own_log[1, 0] = (
        -torch.inf,
        -torch.inf,
        -1e30,
        torch.nan,
    )
    other_log[0, 1], other_log[0, 2], other[0, 1:3] = -torch.inf, -torch.inf, torch.nan
    other_log[1, 1, ..., 0] = -torch.inf
    return x, Source(blend=Blend(other, own_log, other_log))


def merge(space, in_place, *sizes):
    x, source = parts(maker(space), *sizes)
    want, arguments = read(x, source), codec.arguments(AttentionMerge(x, source.blend))
    space.remember()
    if in_place:
        torch.ops.fx_fusion.attention_merge_(*arguments)
    got = x if in_place else torch.ops.fx_fusion.attention_merge(*arguments)[0]
    space.assert_result(got, want, x.dtype)
    space.assert_untouched(but=[x] * in_place)


def into_a_quantiser(space):
    new = maker(space)
    x, source = parts(new, (2, 5, 384), 3)
    run_activation(space, [Columns(x, source=source), Columns(new(2, 5, 128), "gelu")], eager.fp8())


def into_a_norm(space):
    x, source = parts(new := maker(space), (2, 5, 256), 4)
    piece = Rows(x, Norm("layer", 1e-6), (modulation(new, 256),), source=source)
    cases_forms.run_adaln(space, AdaLN((piece,), (bfloat16,)), in_place=True)


def into_a_norm_of_heads(space):
    x, source = parts(maker(space), (2, 5, 3, 64), 1)
    piece = Heads(x, Norm("rms", 1e-6), source=source)
    cases_forms.run_norm_rope(space, NormRope((Joined((piece,), bfloat16),)), in_place=True)


def merging(*arguments):
    return lambda space: merge(space, *arguments)


CASES = {
    "rows_in_place": merging(True, (2, 5, 1536), 12),
    "rows": merging(False, (2, 5, 240), 3, float16, "ringed"),
    "heads_in_place": merging(True, (2, 5, 3, 128), 1),
    "runs_within_a_vector": merging(True, (2, 5, 24), 4, float32, "odd_rows"),
    "odd_width": merging(False, (2, 5, 9), 3, bfloat16, "stepped"),
    **{each.__name__: each for each in (into_a_quantiser, into_a_norm, into_a_norm_of_heads)},
}
