"""QK norms and RoPE as real models write them. An annotation is the shape of a random input.

Every table is noise, so no test can pass by assuming a true rotation or equal neighbours.
"""

# ruff: noqa: F722, F821

import torch
import torch.nn.functional as F

EPS = 0.25  # large enough to show in the result
CASES = {}


def case(*, leftovers=(), launches=1, **counts):
    def register(function):
        CASES[function.__name__] = function, counts, launches, list(leftovers)
        return function

    return register


def rms(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def inverse_rms(x):
    return torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + EPS)


def halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def adjacent(x, cos, sin):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return (x.float() * cos + torch.stack([-b, a], -1).flatten(-2).float() * sin).to(x.dtype)


def as_complex(x, table):
    wide = x.double() if table.dtype == torch.complex128 else x.float()
    pairs = torch.view_as_complex(wide.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * table).flatten(3).type_as(x)


def heads(x, width):
    return x.unflatten(-1, (-1, width))


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))


Q, BHSD, X, W = "B S H D", "B H S D", "B S C", "D"
LOW, TABLE, HALF = "S 1 D", "S 1 D float32", "S 1 D/2 float32"

# Norms


@case(norm_rope=1)
def library_rms_norm(q: Q, w: W, cos: LOW, sin: LOW):
    return halves(rms(q, w), cos, sin)


@case(norm_rope=1)
def only_the_statistic_upcast(q: Q, w: W, cos: LOW, sin: LOW):
    return halves((q * inverse_rms(q)).to(w.dtype) * w, cos, sin)


@case(norm_rope=1)
def float32_weight_and_bias(q: Q, w: "D float32", b: "D float32", cos: TABLE, sin: TABLE):
    return adjacent(q * inverse_rms(q) * w + b, cos, sin)


@case(norm_rope=1)
def weight_after_the_rounding(q: Q, w: W, cos: LOW, sin: LOW):
    x = q.float()
    return halves(w * (x * inverse_rms(x)).to(q.dtype), cos, sin)


@case(norm_rope=1)
def weight_before_the_statistic(q: Q, w: W, cos: LOW, sin: LOW):
    return halves((w * q.float() * inverse_rms(q)).to(q.dtype), cos, sin)


@case(norm_rope=1)
def zero_centred_weight(q: Q, w: W, cos: LOW, sin: LOW):
    return halves((q.float() * inverse_rms(q) * (1.0 + w.float())).type_as(q), cos, sin)


@case(norm_rope=1)
def zero_centred_weight_in_the_library_op(q: Q, w: "D float32", cos: TABLE, sin: TABLE):
    return adjacent(rms(q.float(), w.float() + 1).to(q.dtype), cos, sin)


@case(norm_rope=1)
def power_of_minus_a_half(q: Q, w: W, cos: LOW, sin: LOW):
    x = q.float()
    x = x * torch.pow(x.pow(2).mean(-1, keepdim=True) + EPS, -0.5)
    return halves((x * w.float()).type_as(q), cos, sin)


@case(norm_rope=1)
def division_by_a_root(q: Q, w: W, cos: LOW, sin: LOW):
    x = q.float()
    x = x / torch.sqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + EPS)
    return halves(x.type_as(q) * w, cos, sin)


@case(norm_rope=1)
def float32_copy_with_default_eps(q: Q, w: W, cos: LOW, sin: LOW):
    return halves(F.rms_norm(q.float(), w.shape, w.float()).type_as(q), cos, sin)


@case(norm_rope=1)
def no_weight(q: Q, cos: LOW, sin: LOW):
    return halves(rms(q), cos, sin)


@case(norm_rope=1)
def layer_norm(q: Q, w: W, b: W, cos: TABLE, sin: TABLE):
    return adjacent(F.layer_norm(q, w.shape, w, b, EPS), cos, sin)


@case(norm_rope=1)
def bare_layer_norm_in_float32(q: Q, cos: TABLE, sin: TABLE):
    return adjacent(F.layer_norm(q.float(), q.shape[-1:], eps=EPS).to(q.dtype), cos, sin)


@case(norm_rope=1)
def layer_norm_by_hand_with_a_weight_for_each_head(q: Q, w: "H D", cos: LOW, sin: LOW):
    x = q.float()
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return halves((w.float() * ((x - mean) * torch.rsqrt(variance + EPS))).to(q.dtype), cos, sin)


@case(norm_rope=1)
def l2_norm(q: Q, cos: LOW, sin: LOW):
    return halves(F.normalize(q, dim=-1, eps=4.0), cos, sin)


@case(norm_rope=1)
def scaled_l2_norm(q: Q, w: W, cos: LOW, sin: LOW):
    return halves(F.normalize(q, dim=-1) * 4.0 * w, cos, sin)


@case(norm_rope=1)
def scaled_length_with_a_floor(q: Q, w: W, cos: LOW, sin: LOW):
    return halves(q / (q.norm(dim=-1, keepdim=True) * 0.25).clamp(min=1.0) * w, cos, sin)


# Axes and inputs


@case(norm_rope=1)
def across_heads(x: X, w: "C", cos: TABLE, sin: TABLE):
    return adjacent(heads(rms(x, w), cos.shape[-1]), cos, sin)


@case(norm_rope=1)
def layer_norm_across_heads(x: X, w: "C", b: "C", cos: TABLE, sin: TABLE):
    return adjacent(heads(F.layer_norm(x, w.shape, w, b, EPS), cos.shape[-1]), cos, sin)


@case(norm_rope=1)
def statistic_selected_from_a_dimension_of_one(q: Q, cos: LOW, sin: LOW):
    return halves((q * inverse_rms(q)[None][0]).to(q.dtype), cos, sin)


@case(norm_rope=1)
def squares_transposed_and_back(q: Q, cos: LOW, sin: LOW):
    squares = q.float().square().mT.contiguous().mT
    return halves((q * (squares.mean(-1, True) + EPS).rsqrt()).to(q.dtype), cos, sin)


@case(norm_rope=1)
def transposed_between_norm_and_rotation(q: Q, w: W, cos: "B 1 S D", sin: "B 1 S D"):
    return halves(rms(q, w).transpose(1, 2), cos, sin)


@case(norm_rope=1)
def transposed_first(q: Q, w: W, cos: "S D", sin: "S D"):
    return halves(rms(q.transpose(1, 2), w), cos, sin)


@case(norm_rope=1)
def no_batch(q: "S H D", w: W, cos: LOW, sin: LOW):
    return halves(rms(q, w), cos, sin)


@case(norm_rope=1)
def frames_in_front_of_the_tokens(q: "B T S H D", w: W, cos: LOW, sin: LOW):
    return halves(rms(q, w), cos, sin)


@case(norm_rope=1)
def tokens_in_frames(q: "B T S H D", w: W, cos: "T S 1 D", sin: "T S 1 D"):
    return halves(rms(q, w), cos, sin)


@case(norm_rope=1)
def one_token(q: "1 1 H D", w: W, cos: "1 1 1 D", sin: "1 1 1 D"):
    return halves(rms(q, w).transpose(1, 2), cos, sin)


@case(norm_rope=2)
def packed_qkv(qkv: "B S 3*C", wq: W, wk: W, cos: TABLE, sin: TABLE):
    q, k, v = (heads(x, wq.shape[0]) for x in qkv.chunk(3, -1))
    return attention(adjacent(rms(q, wq), cos, sin), adjacent(rms(k, wk), cos, sin), v)


@case(norm_rope=2)
def packed_with_the_mlp(packed: "B S 9*C", wq: W, wk: W, cos: TABLE, sin: TABLE):
    third = packed.shape[-1] // 3
    qkv, mlp = packed.split([third, 2 * third], -1)
    q, k, v = (heads(x, wq.shape[0]) for x in qkv.chunk(3, -1))
    return attention(adjacent(rms(q, wq), cos, sin), adjacent(rms(k, wk), cos, sin), v), mlp


@case(norm_rope=1)
def interleaved_with_a_gate(packed: "B S H 2*D", w: W, cos: LOW, sin: LOW):
    q, gate = packed.chunk(2, -1)
    return halves(rms(q, w), cos, sin), gate


@case(norm_rope=2)
def fewer_key_heads(q: Q, k: "B S H/2 D", wq: W, wk: W, cos: LOW, sin: LOW):
    return halves(rms(q, wq), cos, sin), halves(rms(k, wk), cos, sin)


@case(norm_rope=2)
def keys_of_other_tokens(q: Q, k: "B T H D", v: "B T H D", tq: "2 S 1 D", tk: "2 T 1 D"):
    return attention(halves(rms(q), tq[0], tq[1]), halves(rms(k), tk[0], tk[1]), v)


@case(norm_only=2)
def never_rotated(q: Q, k: Q, v: Q, wq: W, wk: W):
    return attention(rms(q, wq), rms(k, wk), v)


@case(norm_only=2)
def never_rotated_across_heads(q: X, k: "B T C", v: "B T H D", wq: "C", wk: "C"):
    return attention(heads(rms(q, wq), v.shape[-1]), heads(rms(k, wk), v.shape[-1]), v)


@case(norm_only=1, rope_only=1)
def rotated_before_the_norm(q: Q, w: W, cos: LOW, sin: LOW):
    return rms(halves(q, cos, sin), w)


@case(norm_rope=1)
def second_reader_of_the_norm(q: Q, k: Q, image: "B T H D", w: W, cos: TABLE, sin: TABLE):
    q = rms(q, w)
    return attention(adjacent(q, cos, sin), k, k), attention(q, image, image)


# Rotations


@case(rope_only=1)
def halves_by_slices(q: BHSD, cos: "B S D", sin: "B S D"):
    return halves(q, cos.unsqueeze(1), sin.unsqueeze(1))


@case(norm_rope=1)
def halves_by_chunk(q: Q, cos: TABLE, sin: TABLE):
    x = rms(q)
    a, b = x.chunk(2, -1)
    return (x.float() * cos + torch.cat([-b, a], -1).float() * sin).to(q.dtype)


@case(norm_rope=1)
def halves_by_a_view(q: Q, cos: TABLE, sin: TABLE):
    x = rms(q)
    a, b = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return (x.float() * cos + torch.cat([-b, a], -1).float() * sin).to(q.dtype)


@case(rope_only=1)
def opposite_direction(q: Q, cos: LOW, sin: LOW):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat((b, -a), -1) * sin


@case(norm_rope=1)
def each_half_computed(q: Q, cos: "S 1 D/2", sin: "S 1 D/2"):
    a, b = rms(q).chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


@case(norm_rope=1)
def adjacent_by_unbind(q: Q, w: W, cos: "S D float32", sin: "S D float32"):
    return adjacent(rms(q, w), cos[None, :, None], sin[None, :, None])


@case(rope_only=1)
def adjacent_by_slices(q: Q, cos: LOW, sin: LOW):
    return q * cos + torch.stack((-q[..., 1::2], q[..., 0::2]), -1).flatten(-2) * sin


@case(norm_rope=1)
def adjacent_before_the_head_split(x: X, w: "C", cos: "B S C float32", sin: "B S C float32"):
    return adjacent(rms(x, w), cos, sin)


@case(norm_rope=1)
def adjacent_before_the_head_split_with_no_upcast(x: X, w: "C", cos: X, sin: X):
    return adjacent_by_slices(rms(x, w), cos, sin)


@case(norm_rope=1)
def strided_writes(x: X, w: "C", cos: "1 S 1 D float32", sin: "1 S 1 D float32"):
    x = heads(rms(x, w), cos.shape[-1])
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out.type_as(x)


@case(rope_only=1)
def strided_writes_with_one_table(q: Q, table: "B S 2*D float32"):
    a, b = q.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table.unsqueeze(-2).chunk(2, -1)
    out = torch.empty_like(q)
    out[..., 0::2] = a * cos[..., 0::2] - b * sin[..., 1::2]
    out[..., 1::2] = a * sin[..., 1::2] + b * cos[..., 0::2]
    return out


@case(norm_rope=1)
def results_rounded_then_stacked(q: Q, cos: "S H D/2 float32", sin: "S H D/2 float32"):
    x = rms(q)
    a, b = x[..., 0::2].float(), x[..., 1::2].float()
    results = (a * cos - b * sin).to(q.dtype), (a * sin + b * cos).to(q.dtype)
    return torch.stack(results, -1).flatten(-2)


@case(norm_rope=1)
def complex64(q: Q, w: W, table: "S D/2 complex64"):
    return as_complex(rms(q, w), table.unsqueeze(1))


@case(norm_rope=1)
def complex128(q: Q, w: W, table: "B S 1 D/2 complex128"):
    return as_complex(rms(q, w), table)


@case(norm_rope=1)
def complex128_a_sample_at_a_time(x: "1 S+T C", w: "C", table: "S 1 D/2 complex128"):
    tokens, samples = table.shape[0], []
    for sample in heads(rms(x, w), 2 * table.shape[-1]):
        pairs = torch.view_as_complex(sample[:tokens].double().unflatten(-1, (-1, 2)))
        samples.append(torch.cat([torch.view_as_real(pairs * table).flatten(2), sample[tokens:]]))
    return torch.stack(samples).float()


@case(norm_rope=1)
def real_arithmetic_in_float64(q: Q, w: W, cos: "S 1 D/2 float64", sin: "S 1 D/2 float64"):
    a, b = rms(q, w).double().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).float()


@case(rope_only=1)
def conjugate_table(q: Q, table: "S 1 D/2 complex64"):
    return as_complex(q, table.conj())


@case(rope_only=1)
def complex_table_from_two_real_ones(q: Q, cos: HALF, sin: HALF):
    return as_complex(q, torch.complex(cos, sin))


@case(norm_rope=1)
def matrix_by_columns(q: Q, w: W, matrix: "1 S 1 D/2 2 2 float32"):
    x = rms(q, w).float().reshape(*q.shape[:-1], -1, 1, 2)
    return (matrix[..., 0] * x[..., 0] + matrix[..., 1] * x[..., 1]).reshape(q.shape).type_as(q)


@case(rope_only=1)
def matrix_by_addcmul(q: BHSD, matrix: "B 1 S D/2 2 2 float32"):
    x = q.to(matrix.dtype).reshape(*q.shape[:-1], -1, 1, 2)
    out = matrix[..., 0] * x[..., 0]
    return out.addcmul_(matrix[..., 1], x[..., 1]).reshape(q.shape).type_as(q)


@case(norm_rope=1)
def matrix_by_a_sum(q: Q, w: W, matrix: "S 1 D/2 2 2 float32"):
    x = rms(q, w).reshape(*q.shape[:-1], -1, 1, 2).float()
    return (matrix * x).sum(-1).reshape(q.shape).type_as(q)


@case(norm_rope=1)
def addcmul_into_each_half(x: X, w: "C", cos: "B S H D/2 float32", sin: "B S H D/2 float32"):
    cos, sin = cos.transpose(1, 2).unsqueeze(-2), sin.transpose(1, 2).unsqueeze(-2)
    batch, count, tokens, _, half = cos.shape
    split = rms(x, w).reshape(batch, tokens, count, -1).swapaxes(1, 2)
    split = split.reshape(batch, count, tokens, 2, half).float()
    out = split * cos
    out[..., :1, :].addcmul_(-sin, split[..., 1:, :])
    out[..., 1:, :].addcmul_(sin, split[..., :1, :])
    return out.flatten(-2).swapaxes(1, 2).reshape(x.shape).to(x.dtype)


@case(rope_only=1)
def addcmul_into_each_half_with_no_upcast(q: BHSD, cos: "B H S 1 D/2", sin: "B H S 1 D/2"):
    split = q.unflatten(-1, (2, -1))
    out = split * cos
    out[..., :1, :].addcmul_(-sin, split[..., 1:, :])
    out[..., 1:, :].addcmul_(sin, split[..., :1, :])
    return out.flatten(-2)


@case(rope_only=1)
def halves_by_roll(q: Q, cos: LOW, signed_sin: LOW):
    return q * cos + q.roll(q.shape[-1] // 2, -1) * signed_sin


@case(rope_only=1)
def adjacent_by_flip(q: Q, cos: LOW, signed_sin: LOW):
    return q * cos + q.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * signed_sin


# Modifiers


@case(norm_rope=1)
def partial_halves(q: Q, w: W, cos: "S 1 D/2", sin: "S 1 D/2"):
    x, width = rms(q, w), cos.shape[-1]
    return torch.cat([halves(x[..., :width], cos, sin), x[..., width:]], -1)


@case(rope_only=1)
def partial_adjacent(q: Q, cos: "S 1 3*D/4 float32", sin: "S 1 3*D/4 float32"):
    width = cos.shape[-1]
    return torch.cat([adjacent(q[..., :width], cos, sin), q[..., width:]], -1)


@case(norm_rope=1)
def partial_in_three_parts(q: Q, w: W, cos: "S 1 6", sin: "S 1 6"):
    x = rms(q, w)
    a, b = x[..., :6], x[..., 6:12]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., 12:]], -1)


@case(norm_rope=1)
def partial_by_assignment(q: Q, w: W, cos: "S 1 D/2", sin: "S 1 D/2"):
    x, width = rms(q, w), cos.shape[-1]
    x[..., :width] = halves(x[..., :width], cos, sin)
    return x


@case(rope_only=1, leftovers=["cat"])
def axes_in_the_table(q: Q, time: "2 S 1 6", space: "2 S 1 D-6"):
    table = torch.cat([time, space], -1)
    return halves(q, table[0], table[1])


@case(rope_only=1)
def axes_in_the_tensor(q: Q, cos: "B S 1 D", sin: "B S 1 D"):
    chunks = zip(q.chunk(2, -1), cos.chunk(2, -1), sin.chunk(2, -1), strict=True)
    return torch.cat([halves(*each) for each in chunks], -1)


@case(norm_rope=1)
def axes_in_the_normed_tensor(q: Q, w: W, cos: "B S 1 D", sin: "B S 1 D"):
    return axes_in_the_tensor(rms(q, w), cos, sin)


@case(rope_only=2, leftovers=["cat"])
def axes_in_the_tensor_with_a_table_each(q: Q, rows: "2 S 1 D/2", columns: "2 S 1 D/2"):
    first, second = q.chunk(2, -1)
    return torch.cat([halves(first, *rows), halves(second, *columns)], -1)


@case(norm_rope=1, leftovers=["cos", "sin"])
def angles_as_input(q: Q, w: W, angles: TABLE):
    return halves(rms(q, w).float(), angles.cos(), angles.sin()).to(q.dtype)


JOINT = "T+S 1 D float32"


@case(norm_rope=2)
def norm_concat_rotate(text: "B T H D", image: Q, wt: W, wi: W, cos: JOINT, sin: JOINT):
    return adjacent(torch.cat([rms(text, wt), rms(image, wi)], 1), cos, sin)


@case(norm_rope=2)
def norm_rotate_concat(
    text: "B T H D", image: Q, wt: W, wi: W, tt: "T 1 D/2 complex64", ti: "S 1 D/2 complex64"
):
    return torch.cat([as_complex(rms(text, wt), tt), as_complex(rms(image, wi), ti)], 1)


@case(norm_rope=1, norm_only=1)
def text_joins_unrotated(text: "B T H D", image: Q, wt: W, wi: W, cos: TABLE, sin: TABLE):
    return torch.cat([adjacent(rms(image, wi), cos, sin), rms(text, wt)], 1)


@case(norm_rope=1)
def token_range_by_concat(q: "B S+T H D", w: W, cos: TABLE, sin: TABLE):
    x, video = rms(q, w), cos.shape[0]
    return torch.cat([adjacent(x[:, :video], cos, sin), x[:, video:]], 1)


@case(norm_rope=1)
def token_range_by_assignment(q: "B H T+S D", w: W, b: W, cos: "S D float32", sin: "S D float32"):
    x, text = F.layer_norm(q, w.shape, w, b, EPS), q.shape[2] - cos.shape[0]
    x[:, :, text:] = adjacent(x[:, :, text:], cos, sin)
    return x


# Table preparation, all of which folds into the kernel's addressing


@case(rope_only=1)
def table_sliced(q: Q, cos: "4*S 2*D", sin: "4*S 2*D"):
    tokens, width = q.shape[1], q.shape[3]
    return halves(q, cos[3 : 3 + tokens, None, :width], sin[:tokens, None, width:])


@case(rope_only=1)
def table_repeated(q: Q, cos: "S 1 D/2", sin: "S 1 D/2"):
    return halves(q, cos.repeat(1, 1, 2), sin.repeat(q.shape[0], 1, q.shape[2], 2))


@case(rope_only=1)
def table_repeat_interleaved(q: Q, cos: HALF, sin: HALF):
    return adjacent(q, cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1))


@case(rope_only=1)
def table_doubled_by_cat(q: Q, cos: HALF, sin: HALF):
    return halves(q, torch.cat([cos, cos], -1).to(q.dtype), torch.cat([sin, sin], -1).to(q.dtype))


@case(rope_only=1)
def table_of_halves_reinterleaved(q: Q, cos: LOW, sin: LOW):
    cos, sin = (t[..., : t.shape[-1] // 2].repeat_interleave(2, -1) for t in (cos, sin))
    return adjacent(q, cos, sin)


@case(rope_only=1)
def table_cast_and_made_contiguous(q: Q, cos: "D S float64", sin: "D S"):
    return adjacent(q, cos.t().contiguous().float()[:, None], sin.t().float().contiguous()[:, None])


@case(norm_rope=1)
def table_repeated_over_flat_heads(x: X, w: "C", cos: "S D float32", sin: "S D float32"):
    count = x.shape[-1] // cos.shape[-1]
    return adjacent(rms(x, w), cos.repeat(1, count), sin.repeat(1, count))
