"""Rules that add something that fx_fusion may fuse. Its inner values are live, like any other."""

import torch
from draft import DTYPE_NAMES, Value, require
from op_rules import TOKENS, activation, add_branch, bent, has_heads, has_plain_memory, linear


def has_rows(x):
    return 2 <= x.rank <= 4 and x.width >= 8 and x.width % 2 == 0


def rows(draft):
    x = draft.pick(has_rows) if draft.chance(0.7) else activation(draft)
    if draft.chance(0.1):  # channels first, as a convolution gives them
        x = draft.let(f"{draft.new_input((2, 32, TOKENS))}.transpose(1, 2)")
    elif x.rank > 2 and draft.chance(0.35):
        x = draft.let(f"{x}.transpose({draft.either('0, 1', '1, 2')})")
    require(has_rows(x))
    return x


def split_heads(draft, x):
    return x if x.rank == 4 else draft.let(f"{x}.unflatten(-1, (-1, {min(x.width, 16)}))")


def norm(draft, x):
    """The expression for a norm of `x`."""
    name = draft.either("rms_norm", "layer_norm")
    if not x.is_float:
        return f"{name}({x}.float())"
    wide = draft.either(*[f"{x}.float()"] * 7, f"{x}.double()")
    normed = draft.either(f"{name}({x})", f"{name}({wide}).to({DTYPE_NAMES[x.dtype]})")
    if x.example.requires_grad and draft.chance(0.15):
        normed = bent(draft, normed)
    return f"{normed} * {draft.operand(x)}" if draft.chance(0.3) else normed


def coefficient(draft, x, varying):
    """An operand, the sum of two, or one that is computed, and so is live."""
    first = draft.operand(x, varying)
    if draft.chance(0.25):
        return f"({first} + {draft.operand(x, varying)})"
    return (
        draft.let(f"{first}.tanh()") if isinstance(first, Value) and draft.chance(0.15) else first
    )


def modulated(draft, x, normed):
    varying = draft.either((), (0,), (0,), (0, 1))
    return f"{normed} * (1 + {coefficient(draft, x, varying)}) + {coefficient(draft, x, varying)}"


def rotation(draft, x):
    """A function from a tensor like `x` to the expression for its RoPE."""
    varying = [dim for dim, size in enumerate(x.shape[:-1]) if not isinstance(size, int)] or [1]
    if x.is_float and x.dtype != torch.float64 and draft.chance(0.15):
        shape = [size if size and dim in varying else 1 for dim, size in enumerate(x.shape[:-1])]
        table = draft.tensor((*shape, x.width // 2, 2), torch.float32, std=0.5)
        return lambda y: f"rope_complex({y}, {table})"
    name = draft.either("rope_halves", "rope_pairs")
    cos, sin = draft.operand(x, varying), draft.operand(x, varying)
    return lambda y: f"{name}({y}, {cos}, {sin})"


def norm_rope(draft):
    x = split_heads(draft, rows(draft))
    rotate = rotation(draft, x)
    has_norm = draft.chance(0.7)
    draft.let(rotate(draft.let(norm(draft, x)) if has_norm else x))


def packed_attention(draft):
    x = draft.pick(lambda x: x.rank == 3 and has_rows(x))
    packed = draft.let(linear(draft, x, 96))
    q, k, v = draft.unpack(f"{packed}.unflatten(-1, (3, 2, 16)).unbind(2)", 3)
    rotate = rotation(draft, q)
    q, k = (draft.let(rotate(norm(draft, each))) for each in (q, k))
    if draft.chance(0.6):
        draft.let(f"attend({q}, {k}, {v})")


def two_streams(draft):
    first = split_heads(draft, rows(draft))
    second = draft.like(first, (first.shape[0], 4, *first.shape[2:]))
    joined = draft.let(f"torch.cat([{norm(draft, first)}, {norm(draft, second)}], 1)")
    draft.let(rotation(draft, joined)(joined))


def adaln(draft):
    x = rows(draft)
    if draft.chance(0.5):
        gate = f"{draft.operand(x, (0,))} * " if draft.chance(0.7) else ""
        base = draft.like(x) if None not in x.shape else x
        if x.shape[0] == 1 and None not in x.shape and draft.chance(0.5):  # as positions are
            base = draft.like(x, x.shape[1:])
        x = draft.let(f"{base} + {gate}{x}")
    normed = draft.let(norm(draft, x))
    for _ in range(draft.either(1, 1, 1, 2)):
        draft.let(modulated(draft, normed, normed))


def site_of_a_repeated_cast(draft):
    x = split_heads(draft, rows(draft))
    require(x.is_float)
    dtype = draft.either(*(name for name in ("bf16", "f16", "f32") if name != DTYPE_NAMES[x.dtype]))
    own, other = (draft.let(f"{x}.to({dtype})") for _ in range(2))
    site = draft.either(rotation(draft, own)(own), modulated(draft, own, f"layer_norm({own})"))
    for each in (draft.let(site), other):
        draft.let(linear(draft, each, each.width))


def site_under_autocast(draft):
    x = rows(draft)
    require(x.dtype == torch.float32)
    site = modulated(draft, x, draft.either(f"layer_norm({x})", f"rms_norm({x})"))
    layers = ", ".join(linear(draft, x, 32).replace(f"({x},", "(y,") for _ in range(3))
    dtype = draft.either("bf16", "f16")
    draft.unpack(f"under_autocast({dtype}, {x}, lambda: (lambda y: [{layers}])({site}))", 3)


def adapted_layer(draft):
    x = rows(draft)
    terms = [linear(draft, x, 32)]
    for _ in range(draft.either(1, 1, 2)):
        down, up = (draft.tensor(shape, x.dtype, std=0.2) for shape in ((4, x.width), (32, 4)))
        scale = draft.either(0, 0.5, 1, 2, draft.tensor((), x.dtype, std=0.5))
        terms.append(f"F.linear(F.linear({x}, {down}), {up}) * {scale}")
    draft.let(" + ".join(terms))


def quantiser(draft):
    x = draft.pick(lambda x: has_rows(x) and x.is_float and None not in x.shape)
    value = draft.either(x, x, f"F.gelu({x}, approximate='tanh')", f"F.silu({x}) * {draft.like(x)}")
    dims, dtype = draft.either(-1, -1, tuple(range(x.rank))), draft.either("e4m3", "i8")
    for _ in range(draft.either(1, 1, 2)):
        draft.finals(f"quantised({value}, {dtype}, {dims})", 2)


def linear_gelu(draft):
    x = rows(draft)
    if x.dtype.itemsize > 2:  # float32 is never fused
        x = draft.let(f"{x}.to({draft.either('bf16', 'f16')})")
    draft.let(f"F.gelu({linear(draft, x, 32)}, approximate='tanh')")


def attention_beside_mlp(draft):
    q = split_heads(draft, rows(draft))
    require(has_heads(q))
    attended = draft.let(f"attend({q}, {q}, {draft.like(q)}).flatten(2)")
    parts = [attended, draft.like(attended, (*attended.shape[:-1], draft.either(16, 32)))]
    draft.rng.shuffle(parts)
    draft.let(linear(draft, draft.let(f"torch.cat([{parts[0]}, {parts[1]}], -1)"), 32))


def values_of_two_streams(draft):
    streams = [draft.new_input((1, tokens, 32)) for tokens in (TOKENS, 4)]
    first, second = (split_heads(draft, draft.let(linear(draft, x, 32))) for x in streams)
    v = draft.let(f"torch.cat([{first}, {second}], 1)")
    q = draft.like(v)
    draft.let(f"attend({q}, {q}, {v})")


def site_in_a_branch(draft):
    x = draft.pick(lambda x: has_rows(x) and has_plain_memory(x) and None not in x.shape)
    normed = draft.either("rms_norm(y)", "layer_norm(y)")
    add_branch(draft, x, rotation(draft, x)(normed) if x.rank == 4 else modulated(draft, x, normed))


def norm_that_needs_float64(draft):
    x = draft.tensor((2, TOKENS, 32), torch.float32, mean=1e6)
    normed = draft.let(f"layer_norm({x}.double()).float()")
    draft.let(modulated(draft, normed, normed))


def halves_that_overflow_alone(draft):
    """Either half of the matmul is past float16's range, and their sum is not."""
    q = draft.tensor((1, TOKENS, 2, 8), torch.float16)
    v, mlp = (draft.tensor(s, torch.float16, mean=100) for s in (q.shape, (1, TOKENS, 16)))
    halves = [draft.tensor((16, 16), torch.float16, mean=mean) for mean in (70, -45)]
    joined = f"torch.cat([attend({q}, {q}, {v}).flatten(2), {mlp}], -1)"
    draft.let(f"{joined} @ torch.cat([{halves[0]}, {halves[1]}]) / 16384")


WEIGHTS = {
    norm_rope: 20, packed_attention: 8, two_streams: 4, adaln: 28, linear_gelu: 6,
    attention_beside_mlp: 6, values_of_two_streams: 3, site_in_a_branch: 3,
    norm_that_needs_float64: 1, halves_that_overflow_alone: 1,
    site_of_a_repeated_cast: 6, site_under_autocast: 6, adapted_layer: 8, quantiser: 4,
}  # fmt: skip
READERS = {quantiser: 2, adapted_layer: 1}  # of a site's result
