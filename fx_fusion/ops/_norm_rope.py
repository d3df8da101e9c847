"""QK norm and RoPE as plain functions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fx_fusion._forms.codec import Name
from fx_fusion._forms.common import Coefficient, Norm
from fx_fusion._fusions.norm_rope import op as library
from fx_fusion._fusions.norm_rope.form import Heads, Joined, NormRope, Rotation
from fx_fusion._library.checks import require
from fx_fusion._torch.tensors import in_graph
from fx_fusion.ops._call import Call, float_argument, tensor_argument

Streams = Tensor | Sequence[Tensor]
Weights = Tensor | Sequence[Tensor | None] | None
Rope = Tensor | tuple[Tensor, Tensor] | None
NormOver = Literal["head", "across_heads"] | None
Layout = Literal["bshd", "bhsd"]


@in_graph
def norm_rope(
    q: Streams,
    k: Streams | None = None,
    *,
    rope: Rope = None,
    interleaved: bool = True,
    rotary_dim: int | None = None,
    norm: NormOver = "head",
    q_weight: Weights = None,
    k_weight: Weights = None,
    eps: float = 1e-6,
    boundary: int | None = None,
    layout: Layout = "bshd",
) -> Any:
    """RMS-normalises and then rotates `q` and `k` in one launch, into new tensors.

    Args:
        q: `[B, S, H, D]` in bf16, fp16 or fp32, with any strides. A sequence holds streams, such
            as text and image, which are written one after the other into one result.
        k: like `q`, and may have other heads. None for a single tensor.
        rope: `(cos, sin)`, one complex table, or None for the norm alone. A table is `[S, W]`,
            `[B, S, W]` or 4-D in `layout`, and covers the tokens of all streams. `B` and `H` may
            be 1. `W` is `rotary_dim` or half of it; for a complex table, half.
        interleaved: whether pairs are neighbours. Otherwise they are `rotary_dim / 2` apart.
        rotary_dim: how many leading channels rotate. All, by default.
        norm: over each `"head"`, over a token's row `"across_heads"`, or None for RoPE alone.
        q_weight: `[D]`, `[H, D]` or `[H * D]`. A sequence holds one for each stream.
        k_weight: the same for `k`.
        eps: added to the mean square.
        boundary: parts one tensor into two streams, the second of which starts at this token.
        layout: `"bhsd"` if the tensors are `[B, H, S, D]`.

    Returns:
        The new `q`, or `(q, k)` if `k` is given.
    """
    options = _Options(rope, interleaved, rotary_dim, norm, eps, boundary, layout)
    results = options.run(q, k, q_weight, k_weight, in_place=False)
    results = [options.swap(result) for result in results]
    return results[0] if k is None else tuple(results)


@in_graph
def norm_rope_(
    q: Streams,
    k: Streams | None = None,
    *,
    rope: Rope = None,
    interleaved: bool = True,
    rotary_dim: int | None = None,
    norm: NormOver = "head",
    q_weight: Weights = None,
    k_weight: Weights = None,
    eps: float = 1e-6,
    boundary: int | None = None,
    layout: Layout = "bshd",
) -> None:
    """`norm_rope` in place. `q` and `k` may be parts of one buffer, but may overlap nothing."""
    options = _Options(rope, interleaved, rotary_dim, norm, eps, boundary, layout)
    options.run(q, k, q_weight, k_weight, in_place=True)


def packed_norm_rope_(
    qkv: Tensor, *, q_heads: int, k_heads: int | None = None, **options: Any
) -> None:
    """`norm_rope_` on the Q and K of `qkv`, which is `[B, S, (q_heads + 2 * k_heads) * D]`.

    V is not touched. `k_heads` is `q_heads` by default. The options are those of `norm_rope`, but
    for `layout`.
    """
    k_heads = q_heads if k_heads is None else k_heads
    require(q_heads > 0, "q_heads", "a positive number", q_heads)
    require(k_heads > 0, "k_heads", "a positive number", k_heads)
    heads, shape = q_heads + 2 * k_heads, tensor_argument("qkv", qkv).shape
    if len(shape) != 3 or shape[2] % heads:
        require(False, "qkv", f"[batch, tokens, {heads} * head size]", list(shape))
    parts = qkv.unflatten(2, (heads, shape[2] // heads))
    q, k = parts[:, :, :q_heads], parts[:, :, q_heads : q_heads + k_heads]
    norm_rope_(q, k, layout="bshd", **options)


@dataclass
class _Options:
    """Turns the arguments into a form."""

    rope: Rope
    interleaved: bool
    rotary_dim: int | None
    norm: NormOver
    eps: float
    boundary: int | None
    layout: Layout

    def swap(self, tensor: Tensor) -> Tensor:
        """Between the caller's layout and the op's."""
        return tensor.transpose(1, 2) if self.layout == "bhsd" else tensor

    def run(
        self, q: Streams, k: Streams | None, q_weight: Weights, k_weight: Weights, *, in_place: bool
    ) -> Any:
        require(self.layout in ("bshd", "bhsd"), "layout", "'bshd' or 'bhsd'", repr(self.layout))
        norms = ("head", "across_heads", None)
        require(self.norm in norms, "norm", f"one of {norms}", repr(self.norm))
        require(self.norm or self.rope is not None, "rope", "a table when norm is None", None)
        require(k is not None or k_weight is None, "k_weight", "None without k", "a weight")
        call = Call()
        lanes = [("q", q, q_weight)] + ([] if k is None else [("k", k, k_weight)])
        results = tuple(self._joined(call, *lane) for lane in lanes)
        op = library.in_place if in_place else library.functional
        return call.run(op, NormRope(results), writes=in_place)

    def _joined(self, call: Call, name: str, given: Streams, weights: Weights) -> Joined[Name]:
        streams = self._streams(name, given)
        if not isinstance(weights, Sequence):
            weights = [weights] * len(streams)
        count = len(streams)
        require(len(weights) == count, f"{name}_weight", f"{count}, one a stream", len(weights))
        tables = self._tables(sum(x.shape[1] for x in streams), streams[0].shape[3])
        pieces, start = [], 0
        for index, (x, weight) in enumerate(zip(streams, weights, strict=True)):
            suffix = f"_{index}" if count > 1 else ""
            same = x.dtype == streams[0].dtype
            require(same, name + suffix, f"dtype {streams[0].dtype}, as the first stream", x.dtype)
            rotation = None
            if tables:
                cos, sin = (
                    call.operand(f"{name}_{part}{suffix}", table.narrow(1, start, x.shape[1]))
                    for part, table in zip(("cos", "sin"), tables, strict=True)
                )
                rotation = Rotation(cos, sin, bool(self.interleaved))
            norm = self._norm(call, f"{name}_weight{suffix}", weight, x)
            pieces.append(Heads(call.input(name + suffix, x), norm, rotation))
            start += x.shape[1]
        return Joined(tuple(pieces), streams[0].dtype, heads_first=self.layout == "bhsd")

    def _streams(self, name: str, given: Streams) -> list[Tensor]:
        streams = list(given) if isinstance(given, list | tuple) else [given]
        require(streams, name, "at least one stream", "none")
        checked = []
        for each in streams:
            x = tensor_argument(name, each)
            require(x.dim() == 4, name, f"4 dimensions ({self.layout})", list(x.shape))
            checked.append(self.swap(x))
        if self.boundary is None:
            return checked
        require(len(checked) == 1, "boundary", "None with several streams", self.boundary)
        tokens = checked[0].shape[1]
        require(0 <= self.boundary <= tokens, "boundary", f"0 to {tokens}", self.boundary)
        return [checked[0][:, : self.boundary], checked[0][:, self.boundary :]]

    def _norm(self, call: Call, name: str, weight: Tensor | None, x: Tensor) -> Norm[Name] | None:
        if self.norm is None:
            require(weight is None, name, "None when norm is None", "a weight")
            return None
        coefficient = None
        if weight is not None:
            (heads, width), shape = x.shape[2:], tensor_argument(name, weight).shape
            if shape != (width,) and shape != (heads, width):
                expected = f"shape [{width}], [{heads}, {width}] or [{heads * width}]"
                require(shape == (heads * width,), name, expected, list(shape))
                weight = weight.unflatten(0, (heads, width))
            coefficient = Coefficient((call.operand(name, weight),))
        eps = float_argument("eps", self.eps)
        return Norm("rms", eps, coefficient, across_heads=self.norm == "across_heads")

    def _tables(self, tokens: int, width: int) -> list[Tensor]:
        """cos and sin as `[B, S, H, pairs, entries]`."""
        if self.rope is None:
            return []
        rotary = width if self.rotary_dim is None else self.rotary_dim
        expected = f"an even number up to the head size {width}"
        require(rotary % 2 == 0 and 0 < rotary <= width, "rotary_dim", expected, rotary)
        pairs = rotary // 2
        if isinstance(self.rope, Tensor):
            table = self._rows("rope", self.rope, tokens)
            require(table.is_complex(), "rope", "(cos, sin) or a complex table", table.dtype)
            require(table.shape[-1] == pairs, "rope", f"{pairs} columns", table.shape[-1])
            return list(torch.view_as_real(table.resolve_conj()).split(1, dim=-1))
        is_pair = isinstance(self.rope, list | tuple) and len(self.rope) == 2
        require(is_pair, "rope", "(cos, sin) or a complex table", type(self.rope).__name__)
        tables = []
        for name, given in zip(("cos", "sin"), self.rope, strict=True):
            table = self._rows(name, given, tokens)
            columns = table.shape[-1]
            require(columns in (pairs, rotary), name, f"{pairs} or {rotary} columns", columns)
            if self.interleaved or columns == pairs:
                tables.append(table.unflatten(-1, (pairs, columns // pairs)))
            else:
                tables.append(table.unflatten(-1, (2, pairs)).transpose(-1, -2))
        return tables

    def _rows(self, name: str, table: Tensor, tokens: int) -> Tensor:
        shape = list(tensor_argument(name, table).shape)
        require(2 <= len(shape) <= 4, name, "2 to 4 dimensions", shape)
        if len(shape) == 4:
            table = self.swap(table)
        else:
            table = table[None, :, None] if len(shape) == 2 else table[:, :, None]
        if table.shape[1] != tokens:
            require(False, name, f"{tokens} tokens", f"shape {shape}")
        return table
