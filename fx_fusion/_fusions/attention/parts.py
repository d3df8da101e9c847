"""`fx_fusion::attention_parts`: attention to the keys before a cut, and to those behind it.

It gives both results, and then both log-sum-exps as `[batch, heads, queries, 1]`. The cut is chosen
at run time, so that one graph serves all lengths. With none, the second part is one of no keys.
"""

import torch
from torch import Tensor

from fx_fusion._library.checks import require
from fx_fusion._library.matmuls import define
from fx_fusion.patterns.attention.finder import KEYS_IN_A_TILE, are_aligned
from fx_fusion.patterns.graph.nodes import aten


def cut_of(keys: int) -> int:
    """It leaves at least two keys, as torch itself never gives cuDNN a single one."""
    return (keys - 2) // KEYS_IN_A_TILE * KEYS_IN_A_TILE


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> tuple[Tensor, Tensor]:
    """A row whose scores are all −∞ has a result of 0, and a log-sum-exp of −∞."""
    if not q.is_cuda:
        return _in_plain_torch(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale)
    result, log, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)
    return result, log.view(*q.shape[:-1], 1)


def _in_plain_torch(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with torch.autocast("cpu", enabled=False):
        log = (scores := q.float() @ k.mT * scale).logsumexp(-1, keepdim=True)
        values = scores.softmax(-1).where(log != -torch.inf, 0) @ v
    tokens_first = q.new_empty(values.transpose(1, 2).shape)
    return tokens_first.transpose(1, 2).copy_(values), log


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        require(x.dim() == 4, name, "[batch, heads, tokens, channels]", list(x.shape))


def _run(q: Tensor, k: Tensor, v: Tensor, scale: float | None, fewest_keys: int) -> list[Tensor]:
    _check(q, k, v)
    keys = k.shape[2]
    if keys < fewest_keys or are_aligned(keys) or (cut := cut_of(keys)) <= 0:
        whole, log = attend(q, k, v, scale)
        return [whole, torch.empty_like(whole), log, torch.full_like(log, -torch.inf)]
    first, first_log = attend(q, k[:, :, :cut], v[:, :, :cut], scale)
    second, second_log = attend(q, k[:, :, cut:], v[:, :, cut:], scale)
    return [first, second, first_log, second_log]


def _fake(q: Tensor, k: Tensor, v: Tensor, scale: float | None, fewest_keys: int) -> list[Tensor]:
    _check(q, k, v)
    shape = (*q.shape[:-1], v.shape[-1])
    first, second = (
        attend(q, k, v)[0]
        if q.is_cuda
        else torch.empty_permuted(shape, (0, 2, 1, 3), dtype=q.dtype, device=q.device)
        for _ in range(2)
    )
    return [first, second, *(q.new_empty(*shape[:-1], 1, dtype=torch.float32) for _ in range(2))]


attention_parts = define(
    "attention_parts(Tensor q, Tensor k, Tensor v, float? scale, int fewest_keys) -> Tensor[]",
    _run,
    _fake,
)
