"""Small pieces of models, spelt as their authors would, and a strict comparison with eager."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import OUR_CALL, run_compiled
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fx_fusion

BATCH, TOKENS, HEADS, HEAD = 2, 6, 2, 16
WIDTH = HEADS * HEAD


def rms_norm(x, weight=None, eps=1e-6):
    normed = (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return normed if weight is None else normed * weight


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)


def norm_rope(x, cos, sin, weight=None):
    return rope(rms_norm(x, weight), cos, sin)


def modulate(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def heads(x):
    return x.unflatten(-1, (-1, HEAD))


def attend(q, k, v):
    out = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)))
    return out.transpose(1, 2).flatten(2)


def tables(device="cpu", tokens=TOKENS):
    """Independent values, so that neighbours differ."""
    return tuple(torch.randn(tokens, 1, HEAD, device=device) for _ in range(2))


def projection(device="cpu", parts=1):
    return torch.randn(WIDTH, parts * WIDTH, device=device) / WIDTH**0.5


class Block(nn.Module):
    """A DiT block: two AdaLN sites, and QK norm and RoPE on a packed QKV."""

    def __init__(self, eps=1e-6):
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 3 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm_q, self.norm_k = Norm(eps), Norm(eps)
        self.mlp = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, condition, cos, sin):
        scale, shift, gate = self.modulation(condition)[:, None].chunk(3, -1)
        q, k, v = map(heads, self.qkv(modulate(x, scale, shift)).chunk(3, -1))
        q, k = rope(self.norm_q(q), cos, sin), rope(self.norm_k(k), cos, sin)
        x = x + gate * self.out(self.attend(q, k, v))
        return x + self.mlp(modulate(x, shift, scale))

    def attend(self, q, k, v):
        return attend(q, k, v)


class BrokenBlock(Block):
    def attend(self, q, k, v):
        out = attend(q, k, v)
        torch._dynamo.graph_break()
        return out


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + 0.3 * torch.randn(HEAD)), eps

    def forward(self, x):
        return rms_norm(x, self.weight, self.eps)


class Stack(nn.Module):
    def __init__(self, count=3, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(count))

    def forward(self, x, condition, cos, sin):
        for block in self.blocks:
            x = block(x, condition, cos, sin)
        return x


BLOCK_OPS = ["adaln", "norm_rope_", "adaln_"]


def block_inputs(device="cpu", tokens=TOKENS):
    x = torch.randn(BATCH, tokens, WIDTH, device=device)
    return x, torch.randn(BATCH, WIDTH, device=device), *tables(device, tokens)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def strides(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def check(function, *args, **compile_options):
    """Compiles `function`. Its results, their strides and its inputs must end as in eager."""
    eager_args = tree_map_only(torch.Tensor, torch.clone, args)
    with torch.no_grad():
        want = function(*eager_args)
    compiled = run_compiled(function, *args, compile_options=compile_options)
    assert_close(compiled.output, want)
    assert list(map(strides, tree_leaves(compiled.output))) == list(map(strides, tree_leaves(want)))
    assert_close(
        *([x for x in tree_leaves(each) if torch.is_tensor(x)] for each in (args, eager_args))
    )
    return compiled


def steps(compiled):
    """What the generated code does, in order: "alloc", "kernel", or the name of an op.

    An op's own results are no "alloc", whether the op allocates them or Inductor does.
    """
    body = compiled.code[compiled.code.index("def call(") :].split("def get_args")[0]
    body = body.split("def benchmark_compiled_module")[0]
    lines = [line for line in body.splitlines() if not line.lstrip().startswith("#")]
    lines = [line for at, line in enumerate(lines) if not _allocates_our_result(lines[at:])]
    calls = r"(empty_strided)\w*\(|(cpp_fused|triton_)\w+(?:\.run)?\(|extern_kernels\.(\w+)\("
    found = re.findall(rf"{calls}|{OUR_CALL}|torch\.ops\.\w+\.(\w+)\.\w+\(", "\n".join(lines))
    names = {"empty_strided": "alloc", "cpp_fused": "kernel", "triton_": "kernel"}
    found = ["".join(groups) for groups in found]
    return ["attention" if "attention" in name else names.get(name, name) for name in found]


def _allocates_our_result(lines):
    """Whether the first line allocates a buffer that one of our ops is the first to use."""
    allocation = re.match(r"\s*(\w+) = empty_strided", lines[0])
    uses = (line for line in lines[1:] if re.search(rf"\b{allocation[1]}\b", line))
    return bool(allocation and re.search(OUR_CALL, next(uses, "")))


def python_environment(**variables):
    """For a process that is to import this very checkout, and these test modules."""
    here = Path(__file__).parent
    folders = Path(fx_fusion.__file__).parent.parent, here.parent, here
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables


def run_python(script, *args, **variables):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, args)]
    done = subprocess.run(
        command, env=python_environment(**variables), capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
