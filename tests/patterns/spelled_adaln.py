"""AdaLN and Linear+GELU as real models write them. An annotation is the shape of a random input."""

# ruff: noqa: F722, F821

import math

import torch
import torch.nn.functional as F
from spelled_norm_rope import EPS, case, inverse_rms, rms

X, ROW, W = "B S C", "B 1 C", "C"


def ln(x, weight=None, bias=None):
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def modulate(x, scale, shift):
    return ln(x) * (1 + scale) + shift


# Modulations


@case(modulate=1)
def every_step_rounded(x: X, scale: ROW, shift: ROW):
    return modulate(x, scale, shift)


@case(modulate=1)
def factors_swapped(x: X, scale: ROW, shift: ROW):
    return (1 + scale) * ln(x) + shift


@case(modulate=1)
def all_in_float32(x: X, scale: "B 1 C float32", shift: "B 1 C float32"):
    return (ln(x.float()) * (scale + 1.0) + shift).type_as(x)


@case(modulate=1)
def norm_rounded_and_result_float32(x: X, scale: "B 1 C float32", shift: "B 1 C float32"):
    return ln(x.float()).type_as(x).float() * (1 + scale) + shift


@case(modulate=1)
def affine_layer_norm(x: X, w: W, b: W, scale: "B C", shift: "B C"):
    return ln(x, w, b) * (1 + scale)[:, None, :] + shift[:, None, :]


@case(modulate=1)
def bare_rms_norm(x: X, scale: ROW, shift: ROW):
    return rms(x) * (1 + scale) + shift


@case(modulate=1)
def weighted_rms_norm(x: X, w: W, scale: ROW, shift: ROW):
    return rms(x, w) * (1 + scale) + shift


@case(modulate=1)
def one_added_long_before(x: X, w: W, conditioning: "B 4*C"):
    scale = 1.0 + conditioning.unsqueeze(1).chunk(4, 2)[2]
    return (x * inverse_rms(x)).to(w.dtype) * w * scale


@case(modulate=1)
def rms_norm_and_scale_in_float32(x: X, scale: "B C"):
    return (rms(x.float()) * (1 + scale[:, None].float())).to(x.dtype)


@case(modulate=1)
def no_shift(x: X, scale: ROW):
    return ln(x) * (1 + scale)


@case(modulate=1)
def modulation_by_addcmul(x: X, scale: ROW, shift: ROW):
    return torch.addcmul(shift, ln(x), 1 + scale)


@case(modulate=1)
def modulation_multiplied_out(x: X, scale: ROW, shift: ROW):
    normed = ln(x)
    return normed + normed * scale + shift


@case(launches=0, leftovers=["add", "mul", "add"])
def no_norm(x: X, scale: ROW, shift: ROW):
    return x * (1 + scale) + shift


@case(modulate=2)
def in_place_on_token_ranges(x: X, scale: "B 2 C", shift: "B 2 C"):
    out = ln(x)
    for row, tokens in enumerate((slice(0, 4), slice(4, None))):
        out[:, tokens] *= 1 + scale[:, row : row + 1]
        out[:, tokens] += shift[:, row : row + 1]
    return out


# Sources of scale, shift and gate


@case(modulate=1)
def chunks_of_a_linear_layer(x: X, y: X, embedding: "B C", weight: "12*C C"):
    shift, scale, gate = F.linear(embedding, weight).chunk(12, 1)[3:6]
    x = x + gate.unsqueeze(1) * y
    return x, modulate(x, scale[:, None], shift[:, None])


@case(modulate=1)
def table_plus_embedding(x: X, table: "1 6 C float32", embedding: "B 6 C"):
    shift, scale, *_ = (table + embedding.float()).chunk(6, 1)
    return modulate(x.float(), scale, shift).type_as(x)


@case(modulate=1)
def table_plus_embedding_for_each_token(x: X, y: X, table: "1 6 C float32", embedding: "B S 6 C"):
    chunks = (table.unsqueeze(0) + embedding.float()).chunk(6, 2)
    _, _, gate, shift, scale, _ = (each.squeeze(2) for each in chunks)
    x = (x.float() + y * gate).type_as(x)
    return x, modulate(x.float(), scale, shift).type_as(x)


@case(modulate=1)
def table_plus_embedding_unbound(x: X, table: "6 C", embedding: "B S 6*C"):
    shift, scale, *_ = (table[None, None] + embedding.unflatten(2, (6, -1))).unbind(2)
    return rms(x) * (1 + scale) + shift


@case(modulate=1)
def frames_expanded_to_tokens(x: "B T*S C", embedding: "B T 2*C"):
    each_token = embedding.repeat_interleave(x.shape[1] // embedding.shape[1], 1)
    return modulate(x, *each_token.chunk(2, -1))


@case(modulate=1)
def tokens_reshaped_to_frames(x: "B T*S C", scale: "B T 1 C", shift: "B T 1 C"):
    return (ln(x).unflatten(1, (scale.shape[1], -1)) * (1 + scale) + shift).flatten(1, 2)


@case(modulate=1)
def chosen_by_where(x: X, rows: "2*B 2*C", mask: "B S bool"):
    def choose(both):
        first, second = both.unsqueeze(1).chunk(2)
        return torch.where(mask.unsqueeze(-1), first, second)

    return modulate(x, *map(choose, rows.chunk(2, -1)))


@case(modulate=1, leftovers=["convert_element_type", "index", "index"])
def gathered_for_each_token(x: X, w: W, scales: "2 C", shifts: "2 C", kinds: "S bool"):
    index = kinds.long()
    return rms(x, w) * (1 + scales[index]) + shifts[index]


@case(modulate=2)
def two_token_ranges(x: X, first: "B 2 C", rest: "B 2 C"):
    normed = ln(x)
    ranges = (normed[:, :4], first), (normed[:, 4:], rest)
    return torch.cat([each * (1 + rows[:, :1]) + rows[:, 1:] for each, rows in ranges], 1)


@case(modulate=2)
def two_modulations(x: X, rows: "B 4 C"):
    normed, (scale, shift, scale2, shift2) = ln(x), rows.chunk(4, 1)
    return normed * (1 + scale) + shift, normed * (1 + scale2) + shift2


@case(modulate=1)
def tokens_without_a_batch(x: "S C", scale: "1 C", shift: "1 C"):
    return modulate(x, scale, shift)


@case(modulate=1)
def tokens_in_a_grid(x: "B 2 T S C", scale: "B 1 1 1 C", shift: "B 1 1 1 C"):
    return modulate(x, scale, shift)


# Residuals


@case(modulate=1)
def gated(x: X, y: X, gate: ROW, scale: ROW, shift: ROW):
    x = x + gate * y
    return x, modulate(x, scale, shift)


@case(modulate=1)
def gated_token_slice(x: X, y: "B T+S C", gate: ROW, scale: ROW, shift: ROW):
    x = y[:, -x.shape[1] :] * gate + x
    return x, modulate(x, scale, shift)


@case(modulate=1)
def gated_in_float32(x: X, y: X, gate: "B 1 C float32", scale: ROW, shift: ROW):
    x = (x.float() + y.float() * gate).type_as(x)
    return x, modulate(x.float(), scale.float(), shift.float()).type_as(x)


@case(modulate=1)
def only_the_product_in_float32(x: X, y: X, gate: ROW, scale: ROW, shift: ROW):
    x = x + (gate.float() * y.float()).to(x.dtype)
    return x, modulate(x, scale, shift)


@case(modulate=1)
def sandwich(x: X, y: X, inner: W, outer: W, gate: ROW, scale: ROW):
    x = x + gate.tanh() * rms(y, inner)
    return x, rms(x, outer) * (1 + scale)


@case(modulate=1)
def sandwich_in_float32(x: X, y: X, gate: "B C", scale: ROW):
    x = x + (rms(y.float()) * torch.tanh(gate).unsqueeze(1)).to(y.dtype)
    return x, rms(x) * (1 + scale)


@case(modulate=1)
def tanh_gate(x: X, y: X, gate: ROW, scale: ROW):
    x = x + gate.tanh() * y
    return x, ln(x) * (1 + scale)


@case(modulate=1, leftovers=["sub", "sigmoid"])
def sigmoid_gate(x: X, y: X, gate: ROW, scale: ROW, shift: ROW):
    x = x + y * torch.sigmoid(1 - gate)
    return x, modulate(x, scale, shift)


@case(modulate=1)
def masked_gate(x: X, y: X, gate: ROW, mask: "B 1 1", scale: ROW, shift: ROW):
    x = x + y * gate * mask
    return x, modulate(x, scale, shift)


@case(modulate=1)
def ungated(x: X, y: X, scale: ROW, shift: ROW):
    x = x + y
    return x, modulate(x, scale, shift)


@case(residual_norm=1)
def gated_before_an_affine_norm(x: X, y: X, gate: "B 1 C float32", w: W, b: W):
    x = (x.float() + y * gate).type_as(x)
    return x, ln(x.float(), w.float(), b.float()).type_as(x)


@case(residual_norm=1)
def gated_before_a_bare_norm(x: X, y: X, gate: ROW):
    x = x + y * gate
    return x, rms(x)


@case(modulate=1)
def clamped(x: X, y: X, gate: ROW, scale: ROW, shift: ROW):
    x = (x + gate * y).clip(-2, 2)  # fp16 models clip at 65504, which no test input reaches
    return x, modulate(x, scale, shift)


@case(modulate=1, leftovers=["clone"])  # what was the cat; Inductor drops it later
def streams_joined_before_a_single_block(
    text: "B T C", dt: "B T C", image: X, di: X, gates: "B 2 C", scale: ROW, shift: ROW
):
    x = torch.cat([text + gates[:, :1] * dt, image + gates[:, 1:] * di], 1)
    return x, modulate(x, scale, shift)


@case(launches=0, leftovers=["mul", "add"])
def gated_with_no_norm_after_it(x: X, y: X, gate: ROW):
    return x + gate * y


# Linear and GELU

LINEAR_GELU = {}


def gelu(function):
    LINEAR_GELU[function.__name__] = function
    return function


@gelu
def library_gelu(x: X, weight: "2*C C", bias: "2*C"):
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


@gelu
def gelu_with_a_power(x: X, weight: "2*C C", bias: "2*C"):
    h = F.linear(x, weight, bias)
    return 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + 0.044715 * h.pow(3.0))))


@gelu
def gelu_factored(x: X, weight: "2*C C", bias: "2*C"):
    h = F.linear(x, weight, bias)
    return 0.5 * h * (1.0 + torch.tanh(h * 0.7978845608 * (1.0 + 0.044715 * h * h)))
