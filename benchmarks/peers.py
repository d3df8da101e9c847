"""Other libraries' kernels for the same work, each given its inputs in the layout it wants."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks import spellings as sp
from benchmarks.site_inputs import Site, axes

Call = tuple[Callable[..., Any], list[Tensor]]


def comfy(site: Site, inputs: list[Tensor]) -> Call:
    # The backend itself: the package's own dispatch may pick Triton or eager code.
    from comfy_kitchen.backends import cuda

    if site.fn is sp.adaln:
        return cuda.adaln, inputs
    *tensors, cos, sin = inputs
    if site.fn is sp.qwen3:
        cos, sin = (table[:, :, None, : site.head_size // 2] for table in (cos, sin))
    else:
        cos, sin = cos[..., ::2], sin[..., ::2]
    matrices = torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))

    def packed(qkv: Tensor, *operands: Tensor) -> Any:
        q, k, _ = qkv.unflatten(2, (3, site.heads, -1)).unbind(2)
        return cuda.rms_rope(q, k, *operands)

    def grouped(*operands: Tensor) -> Any:
        return [x.transpose(1, 2) for x in cuda.rms_rope_split_half(*operands)]

    if site.fn is sp.rope:
        return cuda.apply_rope, [*tensors, matrices]
    fn: Any = {sp.packed_head: packed, sp.qwen3: grouped}.get(site.fn, cuda.rms_rope)
    return fn, [*tensors[:-2], matrices, *tensors[-2:]]


def liger(site: Site, inputs: list[Tensor]) -> Call:
    from liger_kernel.transformers.functional import liger_rms_norm, liger_rope

    def rms(x: Tensor, weight: Tensor) -> Any:
        return liger_rms_norm(x, weight, sp.EPS)

    def qk(q: Tensor, k: Tensor, wq: Tensor, wk: Tensor, *tables: Tensor) -> Any:
        q, k = rms(q, wq), rms(k, wk)
        return liger_rope(q.transpose(1, 2), k.transpose(1, 2), *tables) if tables else (q, k)

    return rms if site.fn is sp.single_norm else qk, inputs


def flashinfer(site: Site, inputs: list[Tensor]) -> Call:
    from flashinfer import norm

    def per_token(x: Tensor, y: Tensor, table: Tensor, embedding: Tensor) -> Any:
        gate, shift, scale = embedding.unbind(2)[2:5]
        rows = {"gate_bias": table[:, 2], "shift_bias": table[:, 3], "scale_bias": table[:, 4]}
        return norm.fused_dit_gate_residual_layernorm_scale_shift(y, x, gate, scale, shift, **rows)

    if site.fn is sp.per_token:
        return per_token, inputs
    grid, channels = axes(site.tokens, site.head_size)
    sizes = dict(zip(("ppf", "pph", "ppw"), grid, strict=True), head_dim=site.head_size)
    for axis, count in zip(("frame", "height", "width"), channels, strict=True):
        sizes[f"num_{axis}_channels"] = count
    sizes |= {f"num_heads_{part}": site.heads for part in "qkv"}
    q, k, wq, wk = inputs[:4]
    # It takes only a packed QKV, and also copies V.
    packed = torch.cat([q, k, k], dim=-1)
    return lambda *args: norm.fused_qk_rmsnorm_rope(*args, **sizes)[:2], [packed, wq, wk]


# name: adapter, import name, the spellings that it can do
PEERS: dict[str, tuple[Callable[[Site, list[Tensor]], Call], str, tuple[object, ...]]] = {
    "comfy": (comfy, "comfy_kitchen", (sp.flux, sp.qwen3, sp.packed_head, sp.rope, sp.adaln)),
    "liger": (liger, "liger_kernel", (sp.qwen3, sp.norm, sp.single_norm)),
    "flashinfer": (flashinfer, "flashinfer", (sp.wan, sp.per_token)),
}


def able(site: Site) -> list[str]:
    if site.head_size not in (64, 128):
        return []  # comfy-kitchen refuses some others
    return [
        name for name, (_, module, fns) in PEERS.items() if site.fn in fns and find_spec(module)
    ]


def call(name: str, site: Site, inputs: list[Tensor]) -> Call:
    return PEERS[name][0](site, inputs)
