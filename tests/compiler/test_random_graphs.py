"""Random graphs of views, slices, concatenations and extra readers around a site.

Each is written as source, so that a failure can be read, and pasted into a test of its own.
"""

import random

import blocks
import pytest
import torch
from blocks import BATCH, HEAD, TOKENS, WIDTH, assert_close, projection, strides, tables
from harness import DEVICES, run_compiled

GRAPHS_A_SEED = 6

# `y` is [BATCH, TOKENS, 3 * WIDTH]. `a` and `b` are what it is made from.
SOURCES = [
    "a = b = y = x @ w",
    "a = b = y = x @ w",
    "a = b = y = x @ w",
    "a = b = y = given",
    "a = b = y = given.mul_(2)",
    "a = b = x @ w; y = a + given",
    "a = b = x @ w; y = a.clone()",
    "a = b = x.transpose(0, 1).contiguous() @ w; y = a.transpose(0, 1)",
    "a = b = x.flatten(0, 1) @ w; y = a.view(given.shape)",
    "a = b = torch.cat([x, x], 1) @ w; y = a[:, 1::2]",
    "a, b = x[:, :2] @ w, x[:, 2:] @ w; y = torch.cat([a, b], 1)",
    "a, b = x[0] @ w, x[1] @ w; y = torch.cat([a, b]).view(given.shape)",
    "a, b = x[0] @ w, given[1]; y = torch.stack([a, b])",
    "a, b = x @ w[:, :WIDTH], x @ w[:, WIDTH:]; y = torch.cat([a, b], -1)",
    "a = b = y = x @ w; y[:, 1] = given[:, 0]",
]
PARTINGS = [
    "q, k, v = map(heads, y.chunk(3, -1))",
    "v, q, k = map(heads, y.split(WIDTH, -1))",
    "q, v, k = heads(y).unflatten(2, (3, -1)).unbind(2)",
    "q, k, v = heads(y).unflatten(2, (-1, 3)).unbind(3)",
    "q, k, v = (heads(y)[:, :, at::3] for at in range(3))",
    "q, k, v = (heads(y[..., at : at + WIDTH]) for at in {offsets})",
]
SITES = [
    "q2, k2 = norm_rope(q, cos, sin), norm_rope(k, cos, sin)",
    "q2, k2 = norm_rope(q, cos, sin), k",
    "q2, k2 = norm_rope(q, cos, sin), norm_rope(k, v[0, :, :1], sin)",
    "q2, k2 = norm_rope(q, cos, sin), rope(k, sin, cos)",
    "q2, k2 = norm_rope(norm_rope(q, cos, sin), sin, cos), k",
    "q2, k2 = torch.cat([q[:, :2], norm_rope(q[:, 2:], cos[2:], sin[2:])], 1), k",
    "q2, k2 = rope(torch.cat([rms_norm(q[:, :2]), rms_norm(k[:, 2:])], 1), cos, sin), v",
    "q2, k2 = norm_rope(q.transpose(1, 2), cos[:, 0], sin[:, 0]).transpose(1, 2), k",
    "q2, k2 = heads(modulate(q.flatten(2), x[:, :1], x[:, 1:2])), k",
    "r = x + x[:, :1] * q.flatten(2); q2, k2 = heads(modulate(r, x[:, 1:2], x[:, 2:3])), heads(r)",
    "r = k.flatten(2) + q.flatten(2); q2, k2 = heads(modulate(r, x[:, :1], x[:, :1])), heads(r)",
]
TENSORS = ["a", "b", "y", "q", "k", "v", "v", "v"]
VIEWS = ["", "", "[1:]", "[:, -1]", "[..., -3:]", "[..., ::2]", ".transpose(0, 1)", ".flatten()"]
READERS = [
    "out.append({t})",
    "out.append({t} * 2)",
    "out.append({t}.sum(-1))",
    "late.append({t} * 2)",
    "late.append({t}.flip(0))",
    "late.append(torch.cat([{t}, {t} + 1]))",
    "late.append({t} @ w.new_ones({t}.shape[-1], 2))",
]
WRITERS = [
    "v.mul_(2)",
    "v[:, index] = 1.0",
    "q2[:, index] = v[:, :2]",
    "q2[:, 0] = v[:, 1]",
    "k.copy_(k2 * 1)",
]
ENDS = [
    "out.append(attend(q2, k2, v))",
    "out.append(attend(q2, k2, v))",
    "out.append(q2 * k2)",
    "out += [q2, k2 + 1]",
    "out += [q2.transpose(1, 2), k2.sum(0)]",
    "out.append(q2.flatten(2) @ w + k2.flatten(2) @ w)",
    "out.append(torch.cat([q2, k2], 1).flatten(2) @ w)",
    "out.append(torch.cat([q2.reshape(-1, WIDTH), k2.reshape(-1, WIDTH) @ w[:, :WIDTH]]))",
    "given[..., :WIDTH] = (q2 + k2).flatten(2)",
]


def random_source(rng):
    def readers(tensors):
        count = rng.choice([0, 0, 1, 1, 2])
        views = [rng.choice(tensors) + rng.choice(VIEWS) for _ in range(count)]
        return [rng.choice(READERS).format(t=view) for view in views]

    offsets = [rng.randrange(0, 2 * WIDTH + 1, HEAD // 2) for _ in range(3)]
    parting = rng.choice(PARTINGS).format(offsets=offsets)
    lines = [
        "out, late = [], []",
        rng.choice(SOURCES),
        parting,
        *readers(TENSORS),
        rng.choice(SITES),
        *([rng.choice(WRITERS)] if rng.random() < 0.25 else []),
        *readers([*TENSORS, "q2", "q2", "k2"]),
        rng.choice(ENDS),
        "return out + [each * q2[0, 0, 0, 0] for each in late]",
    ]
    return "\n    ".join(["def graph(x, w, given, cos, sin, index):", *lines])


def define(source):
    scope = dict(vars(blocks))
    exec(source, scope)
    return scope["graph"]


def random_inputs(device):
    x, given = (torch.randn(BATCH, TOKENS, n * WIDTH, device=device) for n in (1, 3))
    return [x, projection(device, 3), given, *tables(device), torch.tensor([4, 1], device=device)]


def is_dense(tensor):
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed else ()) for seed in range(40)]
)
def test_random_graphs_match_eager(device, seed):
    rng = random.Random(seed)
    sources = [random_source(rng) for _ in range(GRAPHS_A_SEED)]
    graphs, inputs = list(map(define, sources)), [random_inputs(device) for _ in sources]
    eager_inputs = [[tensor.clone() for tensor in each] for each in inputs]

    def model(inputs):
        return [graph(*args) for graph, args in zip(graphs, inputs, strict=True)]

    compiled = run_compiled(model, inputs)
    assert compiled.ops
    results = zip(sources, compiled.output, model(eager_inputs), inputs, eager_inputs, strict=True)
    for source, got, want, args, eager_args in results:
        try:
            assert_close((got, args), (want, eager_args))
            # Of a view with gaps, Inductor itself only keeps the order of the strides.
            pairs = [pair for pair in zip(got, want, strict=True) if is_dense(pair[1])]
            assert [strides(a) for a, _ in pairs] == [strides(b) for _, b in pairs]
        except AssertionError as error:
            pytest.fail(f"{error}\n\n{source}")
