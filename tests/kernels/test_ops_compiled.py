"""`fx_fusion.ops` inside `torch.compile`, with no graph break and the bits of an eager call."""

import pytest
import torch

from fx_fusion import ops


def streams(new, tokens):
    def function(text, image, cos, sin, weight):
        return ops.norm_rope([text, image], rope=(cos, sin), q_weight=[weight, None], eps=1e-5)

    tables = new(tokens + 4, 16), new(tokens + 4, 16)
    return function, (new(2, 4, 3, 16), new(2, tokens, 3, 16), *tables, new(16))


def heads_first(new, tokens):
    def function(q, k, cos, sin):
        return ops.norm_rope(q, k, rope=(cos, sin), interleaved=False, rotary_dim=8, layout="bhsd")

    return function, (new(2, 6, tokens, 16), new(2, 3, tokens, 16), new(tokens, 8), new(tokens, 8))


def complex_table(new, tokens):
    def function(q, table):
        ops.norm_rope_(q, rope=table, norm=None)
        return q

    return function, (new(2, tokens, 3, 16), new(tokens, 8, dtype=torch.complex64))


def packed_input(new, tokens):
    def function(qkv, cos, sin, weight):
        options = {"rope": (cos, sin), "norm": "across_heads", "q_weight": weight}
        ops.packed_norm_rope_(qkv, q_heads=3, k_heads=1, **options)
        return qkv

    return function, (new(2, tokens, 80), new(tokens, 8), new(tokens, 8), new(48))


def packed_intermediate(new, tokens):
    def function(x, text_weight, image_weight):
        qkv = x * 2
        before = qkv.abs()  # must not be recomputed after the write
        ops.packed_norm_rope_(qkv, q_heads=2, boundary=3, k_weight=[text_weight, image_weight])
        return before, qkv

    return function, (new(2, tokens, 96), new(16), new(16))


def one_head_of_a_buffer(new, tokens):
    def function(buffer):
        ops.norm_rope_(buffer.unflatten(2, (5, -1))[:, :, 3:4])
        return buffer

    return function, (new(2, tokens, 80),)


def modulated(new, tokens):
    def function(x, table, embedding):
        scale, shift = zip(table.unbind(0), embedding.unbind(2), strict=True)
        return ops.adaln(x, scale, shift, second=(None, shift), dtype=torch.float32)

    return function, (new(3, tokens, 24), new(2, 24), new(3, tokens, 2, 24))


def gated_in_place(new, tokens):
    def function(y, x, projection):
        gate, scale, shift = projection.chunk(3, -1)
        return ops.adaln_(y, scale, shift, residual=x, gate=gate, clamp=2.0, norm="rms")

    return function, (new(2, tokens, 24), new(2, tokens, 24), new(2, 1, 72))


def quantised(new, tokens):
    def function(packed, scale):
        x, gate = packed.chunk(2, -1)
        results = ops.quantise(x, activation="silu", gate=gate, group=16)
        results += ops.adaln(x, scale, quantise=torch.int8)
        return [result.float() for result in results]

    return function, (new(2, tokens, 64), new(2, 1, 32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "build",
    [
        streams,
        heads_first,
        complex_table,
        packed_input,
        packed_intermediate,
        one_head_of_a_buffer,
        modulated,
        gated_in_place,
        quantised,
    ],
)
def test_compiled_equals_eager(build, dynamic, device):
    def new(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, dtype=dtype, device=device)

    function, _ = build(new, 7)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for call, tokens in enumerate((7, 11) if dynamic else (7, 7)):
        _, arguments = build(new, tokens)
        copies = [tensor.clone() for tensor in arguments]
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            got = compiled(*arguments)
        want = function(*copies)
        torch.testing.assert_close((got, arguments), (want, copies), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_input_that_starts_within_its_storage(device):
    def function(qkv):
        ops.packed_norm_rope_(qkv, q_heads=3, k_heads=1)

    got = torch.randn(4, 7, 80, device=device)
    want = got.clone()
    torch.compile(function, fullgraph=True)(got[1:2])
    function(want[1:2])
    assert torch.equal(got, want)
