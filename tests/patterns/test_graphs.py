"""The graph that the pass is given and the one that it leaves. `listing.py` has the notation.

After a deliberate change, EXPECTTEST_ACCEPT=1 rewrites the expected text.
"""

# ruff: noqa: F722, F821

import spelled_adaln as adaln
import spelled_norm_rope as norm_rope
import torch
import torch.nn.functional as F
from expecttest import TestCase
from listing import listing
from rewritten import checked, inputs_of
from spelled_adaln import ROW, X


class GraphTest(TestCase):
    def graphs(self, function, dtype=torch.bfloat16, **counts):
        """Also checks the values, and that exactly `counts` sites are found and fused."""
        result = checked(function, *inputs_of(function, dtype))
        self.assertEqual((result.fused, result.reasons), (counts, []))
        before, after = (listing(each, result.inputs) for each in (result.before, result.after))
        return f"{before}\n== becomes ==\n{after}"


class TestNormRope(GraphTest):
    def test_per_head(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.library_rms_norm, norm_rope=1),
            """\
v0 = f32(q) * rsqrt(mean(f32(q) ** 2, [3], True) + 0.25)
v1 = v0 * w
v2 = cat([neg(bf16(v1)<3,10,4,8>+8), bf16(v1)<3,10,4,8>], -1)
return (bf16(v1) * cos) + (v2 * sin)
== becomes ==
v0 = fx_fusion.norm_rope(x0=q, t0=w, cos0=cos<10,1,8,2>, sin0=sin<10,1,8,2>,
    NormRope((Joined((Heads(x0, norm=Norm('rms', 0.25, weight=Coefficient((t0,))),
    rotation=Rotation(cos0, sin0, interleaved=False)),), bfloat16),)))
return v0.0""",
        )

    def test_across_heads(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.across_heads, norm_rope=1),
            """\
v0 = f32(x) * rsqrt(mean(f32(x) ** 2, [2], True) + 0.25)
v1 = v0 * w
v2 = cat([neg(bf16(v1)<3,10,4,8>+1)<3,10,4,8,1>, bf16(v1)<3,10,4,8,1>], -1)
v3 = (f32(bf16(v1)<3,10,4,16>) * cos) + (f32(v2<3,10,4,16>) * sin)
return bf16(v3)
== becomes ==
v0 = fx_fusion.norm_rope(x0=x<3,10,4,16>, t0=w<4,16>, cos0=cos<10,1,8,2>, sin0=sin<10,1,8,2>,
    NormRope((Joined((Heads(x0, norm=Norm('rms', 0.25, weight=Coefficient((t0,)),
    across_heads=True), rotation=Rotation(cos0, sin0, interleaved=True)),), bfloat16),)))
return v0.0""",
        )

    def test_packed_qkv(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.packed_qkv, norm_rope=2),
            """\
v0 = mean(f32(qkv<3,10,4,16>) ** 2, [3], True) + 0.25
v1 = (f32(qkv<3,10,4,16>) * rsqrt(v0)) * wq
v2 = mean(f32(qkv<3,10,4,16>+64) ** 2, [3], True) + 0.25
v3 = (f32(qkv<3,10,4,16>+64) * rsqrt(v2)) * wk
v4 = cat([neg(bf16(v1)<3,10,4,8>+1)<3,10,4,8,1>, bf16(v1)<3,10,4,8,1>], -1)
v5 = (f32(bf16(v1)) * cos) + (f32(v4<3,10,4,16>) * sin)
v6 = cat([neg(bf16(v3)<3,10,4,8>+1)<3,10,4,8,1>, bf16(v3)<3,10,4,8,1>], -1)
v7 = (f32(bf16(v3)) * cos) + (f32(v6<3,10,4,16>) * sin)
v8 = attention(bf16(v5)<3,4,10,16>, bf16(v7)<3,4,10,16>, qkv<3,4,10,16>+128)
return v8.0
== becomes ==
v0 = fx_fusion.norm_rope(x0=qkv<3,10,4,16>, x1=qkv<3,10,4,16>+64, t0=wq, cos0=cos<10,1,8,2>,
    sin0=sin<10,1,8,2>, t1=wk,
    NormRope((Joined((Heads(x0, norm=Norm('rms', 0.25, weight=Coefficient((t0,))),
    rotation=Rotation(cos0, sin0, interleaved=True)),), bfloat16), Joined((Heads(x1,
    norm=Norm('rms', 0.25, weight=Coefficient((t1,))), rotation=Rotation(cos0, sin0,
    interleaved=True)),), bfloat16))))
v1 = attention(v0.0<3,4,10,16>, v0.1<3,4,10,16>, qkv<3,4,10,16>+128)
return v1.0""",
        )

    def test_two_streams(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.norm_concat_rotate, norm_rope=2),
            """\
v0 = f32(text) * rsqrt(mean(f32(text) ** 2, [3], True) + 0.25)
v1 = f32(image) * rsqrt(mean(f32(image) ** 2, [3], True) + 0.25)
v2 = cat([bf16(v0 * wt), bf16(v1 * wi)], 1)
v3 = cat([neg(v2<3,17,4,8>+1)<3,17,4,8,1>, v2<3,17,4,8,1>], -1)
return bf16((f32(v2) * cos) + (f32(v3<3,17,4,16>) * sin))
== becomes ==
v0 = fx_fusion.norm_rope(x0=text, x1=image, t0=wt, cos0=cos<7,1,8,2>, sin0=sin<7,1,8,2>, t1=wi,
    cos1=cos<10,1,8,2>+112, sin1=sin<10,1,8,2>+112,
    NormRope((Joined((Heads(x0, norm=Norm('rms', 0.25, weight=Coefficient((t0,))),
    rotation=Rotation(cos0, sin0, interleaved=True)), Heads(x1, norm=Norm('rms', 0.25,
    weight=Coefficient((t1,))), rotation=Rotation(cos1, sin1, interleaved=True))), bfloat16),)))
return v0.0""",
        )


class TestTablePreparation(GraphTest):
    def test_repeat_interleave(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.table_repeat_interleaved, rope_only=1),
            """\
v0 = cat([neg(q<3,10,4,8>+1)<3,10,4,8,1>, q<3,10,4,8,1>], -1)
v1 = f32(v0<3,10,4,16>) * clone(sin<10,1,8,2>)<10,1,16>
return bf16((f32(q) * clone(cos<10,1,8,2>)<10,1,16>) + v1)
== becomes ==
v0 = fx_fusion.norm_rope(x0=q, cos0=cos<10,1,8,1>, sin0=sin<10,1,8,1>,
    NormRope((Joined((Heads(x0, rotation=Rotation(cos0, sin0, interleaved=True)),),
    bfloat16),)))
return v0.0""",
        )

    def test_cat_and_cast(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.table_doubled_by_cat, rope_only=1),
            """\
v0 = cat([neg(q<3,10,4,8>+8), q<3,10,4,8>], -1) * bf16(clone(sin<10,1,2,8>)<10,1,16>)
return (q * bf16(clone(cos<10,1,2,8>)<10,1,16>)) + v0
== becomes ==
v0 = fx_fusion.norm_rope(x0=q, cos0=cos<10,1,8,1>, sin0=sin<10,1,8,1>,
    NormRope((Joined((Heads(x0, rotation=Rotation(cos0, sin0, interleaved=False)),),
    bfloat16),)))
return v0.0""",
        )

    def test_repeat_over_batch_and_heads(self):
        self.assertExpectedInline(
            self.graphs(norm_rope.table_repeated, rope_only=1),
            """\
v0 = repeat(cos, [1, 1, 2])
v1 = repeat(sin, [3, 1, 4, 2])
v2 = cat([neg(q<3,10,4,8>+8), q<3,10,4,8>], -1) * v1
return (q * v0) + v2
== becomes ==
v0 = fx_fusion.norm_rope(x0=q, cos0=cos<10,1,8,1>, sin0=sin<10,1,8,1>,
    NormRope((Joined((Heads(x0, rotation=Rotation(cos0, sin0, interleaved=False)),),
    bfloat16),)))
return v0.0""",
        )


class TestResidual(GraphTest):
    def test_ungated(self):
        self.assertExpectedInline(
            self.graphs(adaln.ungated, modulate=1),
            """\
v0 = x + y
v1 = var_mean(f32(v0), [2])
v2 = bf16((f32(v0) - v1.1) * rsqrt(v1.0 + 0.25)) * (scale + 1)
return v0, v2 + shift
== becomes ==
v0 = fx_fusion.adaln(x0=y, t0=scale, t1=shift, base0=x,
    AdaLN((Rows(x0, Norm('layer', 0.25), (Modulation(scale=Coefficient((t0,), constant=1.0),
    shift=Coefficient((t1,))),), residual=Residual(base0)),), (bfloat16,),
    residual_dtype=bfloat16))
return v0.0, v0.1""",
        )

    def test_gated(self):
        self.assertExpectedInline(
            self.graphs(adaln.gated, modulate=1),
            """\
v0 = x + (gate * y)
v1 = var_mean(f32(v0), [2])
v2 = bf16((f32(v0) - v1.1) * rsqrt(v1.0 + 0.25)) * (scale + 1)
return v0, v2 + shift
== becomes ==
v0 = fx_fusion.adaln(x0=y, t0=scale, t1=shift, base0=x, t2=gate,
    AdaLN((Rows(x0, Norm('layer', 0.25), (Modulation(scale=Coefficient((t0,), constant=1.0),
    shift=Coefficient((t1,))),), residual=Residual(base0, gates=(Coefficient((t2,)),))),),
    (bfloat16,), residual_dtype=bfloat16))
return v0.0, v0.1""",
        )

    def test_sandwich(self):
        self.assertExpectedInline(
            self.graphs(adaln.sandwich, modulate=1),
            """\
v0 = f32(y) * rsqrt(mean(f32(y) ** 2, [2], True) + 0.25)
v1 = x + (tanh(gate) * bf16(v0 * inner))
v2 = f32(v1) * rsqrt(mean(f32(v1) ** 2, [2], True) + 0.25)
return v1, bf16(v2 * outer) * (scale + 1)
== becomes ==
v0 = fx_fusion.adaln(x0=y, t0=outer, t1=scale, base0=x, t2=gate, t3=inner,
    AdaLN((Rows(x0, Norm('rms', 0.25, weight=Coefficient((t0,))),
    (Modulation(scale=Coefficient((t1,), constant=1.0)),), residual=Residual(base0,
    gates=(Coefficient((t2,), tanh=True),), norm=Norm('rms', 0.25,
    weight=Coefficient((t3,))))),), (bfloat16,), residual_dtype=bfloat16))
return v0.0, v0.1""",
        )

    def test_float16_clamp(self):
        def clamped(x: X, y: X, gate: ROW, scale: ROW, shift: ROW):
            x = (x + gate * y).clip(-65504, 65504)
            return x, adaln.modulate(x, scale, shift)

        self.assertExpectedInline(
            self.graphs(clamped, torch.float16, modulate=1),
            """\
v0 = clamp_max(clamp_min(f32(x + (gate * y)), -65504), 65504)
v1 = var_mean(f32(f16(v0)), [2])
v2 = f16((f32(f16(v0)) - v1.1) * rsqrt(v1.0 + 0.25)) * (scale + 1)
return f16(v0), v2 + shift
== becomes ==
v0 = fx_fusion.adaln(x0=y, t0=scale, t1=shift, base0=x, t2=gate,
    AdaLN((Rows(x0, Norm('layer', 0.25), (Modulation(scale=Coefficient((t0,), constant=1.0),
    shift=Coefficient((t1,))),), residual=Residual(base0, gates=(Coefficient((t2,)),),
    limit=65504.0)),), (float16,), residual_dtype=float16))
return v0.0, v0.1""",
        )

    def test_table_plus_embedding_for_each_token(self):
        self.assertExpectedInline(
            self.graphs(adaln.table_plus_embedding_for_each_token, modulate=1),
            """\
v0 = table<1,1,6,64> + f32(embedding)
v1 = f32(x) + (y * v0<3,10,64>+128)
v2 = var_mean(f32(bf16(v1)), [2])
v3 = ((f32(bf16(v1)) - v2.1) * rsqrt(v2.0 + 0.25)) * (v0<3,10,64>+256 + 1)
return bf16(v1), bf16(v3 + v0<3,10,64>+192)
== becomes ==
v0 = fx_fusion.adaln(x0=y, t0=table<64>+256, t1=embedding<3,10,64>+256, t2=table<64>+192,
    t3=embedding<3,10,64>+192, base0=x, t4=table<64>+128, t5=embedding<3,10,64>+128,
    AdaLN((Rows(x0, Norm('layer', 0.25), (Modulation(scale=Coefficient((t0, t1), constant=1.0),
    shift=Coefficient((t2, t3))),), residual=Residual(base0, gates=(Coefficient((t4, t5)),))),),
    (bfloat16,), residual_dtype=bfloat16))
return v0.0, v0.1""",
        )

    def test_streams_joined_before_a_single_block(self):
        self.assertExpectedInline(
            self.graphs(adaln.streams_joined_before_a_single_block, modulate=1),
            """\
v0 = cat([text + (gates<3,1,64> * dt), image + (gates<3,1,64>+64 * di)], 1)
v1 = var_mean(f32(v0), [2])
v2 = bf16((f32(v0) - v1.1) * rsqrt(v1.0 + 0.25)) * (scale + 1)
return v0, v2 + shift
== becomes ==
v0 = fx_fusion.adaln(x0=dt, x1=di, t0=scale, t1=shift, base0=text, t2=gates<3,1,64>,
    base1=image, t3=gates<3,1,64>+64,
    AdaLN((Rows(x0, Norm('layer', 0.25), (Modulation(scale=Coefficient((t0,), constant=1.0),
    shift=Coefficient((t1,))),), residual=Residual(base0, gates=(Coefficient((t2,)),))),
    Rows(x1, Norm('layer', 0.25), (Modulation(scale=Coefficient((t0,), constant=1.0),
    shift=Coefficient((t1,))),), residual=Residual(base1, gates=(Coefficient((t3,)),)))),
    (bfloat16,), residual_dtype=bfloat16))
return clone(v0.0), v0.1""",
        )


class TestLinearGelu(GraphTest):
    def test_tanh_gelu(self):
        self.assertExpectedInline(
            self.graphs(adaln.library_gelu, linear_gelu=1),
            """\
v0 = addmm(bias, x<30,64>, weight<64,128>)
v1 = (f32(v0<3,10,128>) * f32(v0<3,10,128>)) * f32(v0<3,10,128>)
v2 = (f32(v0<3,10,128>) + (v1 * 0.044715)) * 0.7978845608028654
return bf16((f32(v0<3,10,128>) * 0.5) * (tanh(v2) + 1))
== becomes ==
v0 = fx_fusion.linear_gelu(bias, x<30,64>, weight<64,128>)
return v0<3,10,128>""",
        )

    def test_exact_gelu_stays(self):
        def exact(x: X, weight: "2*C C", bias: "2*C"):
            return F.gelu(F.linear(x, weight, bias))

        self.assertExpectedInline(
            self.graphs(exact),
            """\
v0 = addmm(bias, x<30,64>, weight<64,128>)
v1 = erf(f32(v0<3,10,128>) * 0.7071067811865476) + 1
return bf16((f32(v0<3,10,128>) * 0.5) * v1)
== becomes ==
v0 = addmm(bias, x<30,64>, weight<64,128>)
v1 = erf(f32(v0<3,10,128>) * 0.7071067811865476) + 1
return bf16((f32(v0<3,10,128>) * 0.5) * v1)""",
        )
