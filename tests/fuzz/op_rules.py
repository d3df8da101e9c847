"""Rules that add an ordinary op to a draft.

No rule turns a computed float into an integer or a decision, so a rounding never grows into a
difference that could be taken for a fault.
"""

import torch
from draft import DTYPE_NAMES, require
from vocabulary import CUSTOM_OPS

TOKENS = "tokens"


def subscript(dim, index):
    return f"[{':, ' * dim}{index}]"


def some_slice(draft, x):
    dim = draft.dim(x, least=2)
    half = x.least_size(dim) // 2
    return subscript(dim, draft.either(0, -1, "1:", f":{half}", f"{half}:", "::2", "1::2"))


def activation(draft, dtype=None):
    batch = draft.either(1, 2, 2)
    shapes = (batch, TOKENS, 32), (batch, TOKENS, 2, 16), (TOKENS, batch, 16), (TOKENS, 32)
    return draft.new_input(draft.either(*shapes, (batch, 4, 16)), dtype)


def integers(draft):
    activation(draft, draft.either(torch.int32, torch.int64))


def bent(draft, expression):
    """The same values, with another gradient."""
    return f"{draft.either('detached', 'without_gradients', 'halve_gradient')}({expression})"


def bend_gradient(draft):
    draft.let(bent(draft, draft.pick(lambda x: x.example.requires_grad)), writable=False)


def detach_in_place(draft):
    x = draft.pick(lambda x: x.example.grad_fn is not None and not x.example._is_view())
    draft.do(f"{x}.detach_()")


# Views


def permute(draft):
    x = draft.pick(lambda x: x.rank > 1)
    first, second = sorted(draft.rng.sample(range(x.rank), 2))
    permuted = f"{x}.permute{draft.permutation(x.rank)}"
    draft.let(draft.either(f"{x}.transpose({first}, {second})", permuted))


def narrow(draft):
    x = draft.pick()
    draft.let(f"{x}{some_slice(draft, x)}")


def expand(draft):
    x = draft.pick(lambda x: 0 < x.rank < 4)
    sizes = [-1] * x.rank
    sizes.insert(dim := draft.rng.randrange(x.rank), 2)
    draft.let(f"{x}.unsqueeze({dim}).expand({sizes})", writable=False)


def reshape(draft):
    x = draft.pick(lambda x: None not in x.shape)
    dim = draft.dim(x)
    ways = [f"flatten({dim - 1}, {dim})", f"view(-1, {x}.shape[-1])", f"squeeze({dim})"]
    if x.rank < 5 and isinstance(x.shape[dim], int):
        ways += [f"unflatten({dim}, (2, -1))", f"unflatten({dim}, (-1, 8))", f"unsqueeze({dim})"]
    draft.let(f"{x}.{draft.either(*ways)}")


def chunk(draft):
    x = draft.pick(lambda x: x.width >= 16)
    count = 3 if x.width % 3 == 0 else 2
    ways = f"{x}.chunk({count}, -1)", f"{x}.unflatten(-1, ({count}, -1)).unbind(-2)"
    draft.unpack(draft.either(*ways), count)


def as_strided(draft):
    x = draft.pick(lambda x: x.writable and None not in x.shape and x.example.numel() >= 32)
    require(x.example.untyped_storage().nbytes() == x.example.nbytes)  # there are no gaps to see
    size, stride = draft.either(((4, 8), (8, 1)), ((8, 4), (1, 8)), ((2, 8), (16, 2)))
    draft.let(f"{x}.as_strided({size}, {stride})", writable=False)


def innermost_last(x):
    """The expression for a view of `x` whose last stride is 1."""
    dims = [dim for dim in range(x.rank) if x.example.stride(dim) == 1 and x.least_size(dim) > 1]
    require(dims and None not in x.shape)
    return x if dims[0] == x.rank - 1 else f"{x}.movedim({dims[0]}, -1)"


def view_as_complex(draft):
    x = draft.pick(lambda x: x.dtype == torch.float32)
    even = "" if x.example.stride()[-1:] == (1,) else "[..., :2]"
    pairs = f"torch.view_as_complex({innermost_last(x)}{even}.unflatten(-1, (-1, 2)))"
    draft.let(draft.either(f"{pairs}.abs()", f"torch.view_as_real({pairs} * 2)"))


def view_as_dtype(draft):
    x = draft.pick(lambda x: x.dtype.itemsize <= 4 and not x.example.requires_grad)
    bits, dtype = 8 * x.dtype.itemsize, DTYPE_NAMES[x.dtype]
    ways = [f"{x}.view(i{bits}).view({dtype})"]
    if x.is_float:
        ways.append(f"({x}.view(i{bits}) & {2 ** (bits - 1) - 1}).view({dtype})")
    if x.dtype == torch.float32:
        ways.append(f"{innermost_last(x)}.view(bf16)[..., 1::2]")  # the upper halves
    draft.let(draft.either(*ways), writable=False)


# Copies


def other_dtype(draft, x):
    floats = ["bf16", "f16", "f32", "f64"]
    names = floats if x.is_float else ["f32", "i32", "i64"]
    return draft.either(*(name for name in names if name != DTYPE_NAMES[x.dtype]))


def cast(draft):
    x = draft.pick()
    dtype = other_dtype(draft, x)
    casts = [draft.let(f"{x}.to({dtype})") for _ in range(draft.either(1, 2, 2))]
    if len(casts) > 1 and draft.chance(0.5):  # two casts differ only after a write
        draft.either(write, index_put, index_put)(draft, draft.either(*casts))
    if x.is_float and draft.chance(0.3):
        draft.let(f"{casts[-1]}.to({DTYPE_NAMES[x.dtype]})")


def copy(draft):
    x = draft.pick()
    ways = "clone()", "contiguous()", "clone(memory_format=torch.contiguous_format)"
    ways += (f"to({DTYPE_NAMES[x.dtype]}, copy=True)",)
    draft.let(f"{x}.{draft.either(*ways, f'flip({draft.dim(x)})')}")


def join(draft):
    x = draft.pick()
    dim = draft.dim(x)
    parts = [x, x if draft.chance(0.2) else draft.like(x)]
    draft.rng.shuffle(parts)
    op = "stack" if x.rank < 4 and draft.chance(0.3) else "cat"
    draft.let(f"torch.{op}([{parts[0]}, {parts[1]}], {dim})")


def rejoin(draft):
    x = draft.pick()
    dim = draft.dim(x, least=2)
    cut = draft.rng.randrange(1, x.least_size(dim))
    head, tail = f"{x}{subscript(dim, f':{cut}')}", f"{x}{subscript(dim, f'{cut}:')}"
    ways = *[f"[{head}, {tail}]"] * 2, f"{x}.chunk(2, {dim})", f"[{tail}, {head}]"
    draft.let(f"torch.cat({draft.either(*ways)}, {dim})")
    if draft.chance(0.4):  # a copy and its source differ only after a write
        write(draft, draft.either(x, x, draft.pool[-1]))


def indices(draft, x, dim):
    size = x.shape[dim]
    return draft.argument(f"draw.indices({size}, {draft.either(size, 2)})")


def gather(draft):
    x = draft.pick()
    dim = draft.dim(x, least=2)
    draft.let(f"{x}{subscript(dim, indices(draft, x, dim))}")


def select_by_mask(draft):
    x = draft.pick(lambda x: TOKENS in x.shape and None not in x.shape)
    mask = draft.argument("draw.mask(tokens, kept)")
    draft.let(f"{x}{subscript(x.shape.index(TOKENS), mask)}")


# Arithmetic


def pointwise(draft):
    x = draft.pick()
    unary = [f"-{x}", f"{x}.abs()", f"{x} * 1", f"{x} + 0", f"{x}.clamp(-2, 2)"]
    unary += [f"{x}.tanh()", f"F.silu({x})"] if x.is_float else [f"{x} // 2"]
    if draft.chance(0.5):
        draft.let(draft.either(*unary))
        return
    other = draft.like(x) if draft.chance(0.6) else draft.operand(x)
    draft.let(draft.either(f"{x} + {other}", f"{other} * {x}", f"{other} - {x}"))


def reduce(draft):
    x = draft.pick(lambda x: x.rank > 1)
    draft.let(f"{x}.{'mean' if x.is_float else 'amax'}({draft.dim(x)}, {draft.chance(0.5)})")


def linear(draft, x, width):
    """The expression for a linear layer."""
    require(x.is_float and x.width)
    weight = draft.tensor((width, x.width), x.dtype, std=round(x.width**-0.5, 2))
    bias = f", {draft.tensor((width,), x.dtype)}" if draft.chance(0.5) else ""
    return f"F.linear({x}, {weight}{bias})"


def matmul(draft):
    x = draft.pick(lambda x: x.is_float and x.rank > 1 and x.width)
    if draft.chance(0.2):
        draft.let(f"{x}.mT @ {draft.like(x)} / 16")
    else:
        draft.let(linear(draft, x, draft.either(16, 32, 32, 96)))


def has_heads(x):
    return x.is_float and x.rank == 4 and x.width >= 8 and None not in x.shape


def attention(draft):
    q = draft.pick(has_heads)
    draft.let(f"attend({q}, {draft.either(q, draft.like(q))}, {draft.like(q)})")


# Writes


def is_writable(x):
    return x.writable and x.rank > 0


def part_of(draft, x):
    return draft.let(f"{x}{some_slice(draft, x)}") if draft.chance(0.6) else x


def source_for(draft, target, shape=None):
    """A number or a tensor that may be written to `target`, which it must not overlap."""
    if draft.chance(0.25):
        return draft.either(0, 1, 3)
    source = draft.like(target, shape)
    return f"{source} * 2" if source.aliases(target) else source


def write(draft, x=None):
    x = x or draft.pick(is_writable)
    require(is_writable(x))
    target = part_of(draft, x)
    source = source_for(draft, target)
    ways = f".copy_({source})", f".add_({source})", f"[...] = {source}", ".mul_(-2)", ".zero_()"
    draft.do(f"{target}{draft.either(*ways)}")


def index_put(draft, x=None):
    x = x or draft.pick(is_writable)
    dim = draft.dim(x, least=2)
    size = x.shape[dim]
    count = draft.either(size, size, 2)
    index = draft.argument(f"draw.indices({size}, {count})")
    source = source_for(draft, x, (*x.shape[:dim], count, *x.shape[dim + 1 :]))
    if dim == 0 and draft.chance(0.3):
        draft.let(f"{x}.index_put([{index}], {source}, accumulate={draft.chance(0.5)})")
    else:
        draft.do(f"{x}{subscript(dim, index)} = {source}")


# Ops that the compiler cannot see into


def custom_op_call(draft, x):
    name = draft.either(*CUSTOM_OPS)
    given = f"{x}.contiguous()" if name == "contiguous" else x
    return f"torch.ops.fuzz.{name}({given})"


def has_plain_memory(x):
    return x.writable and x.rank > 1 and not x.example.requires_grad


def custom_read(draft):
    draft.let(custom_op_call(draft, draft.pick(has_plain_memory)))


def custom_write(draft):
    x, name = draft.pick(has_plain_memory), draft.either(*CUSTOM_OPS)
    target = part_of(draft, x)
    require(name != "contiguous" or all(each.is_contiguous() for each in target.examples))
    draft.do(f"torch.ops.fuzz.{name}_({target})")


def add_branch(draft, x, taken):
    """`taken` is an expression in `y`, which stands for `x`."""
    require(draft.mode.sizes != "dynamic")  # torch.cond refuses most strides of symbolic widths
    other = draft.either("y * 2", "y.contiguous() * 2", f"-({taken})")
    flag = draft.argument("draw.flag(flag)")
    draft.let(f"cond({flag}, lambda y: {taken}, lambda y: {other}, {x})")


def branch(draft):
    x = draft.pick(lambda x: has_plain_memory(x) and None not in x.shape)
    add_branch(draft, x, draft.either(custom_op_call(draft, "y"), "y + 1"))


WEIGHTS = {
    activation: 1, integers: 1,
    permute: 6, narrow: 4, expand: 1, reshape: 4, chunk: 2,
    as_strided: 1, view_as_complex: 3, view_as_dtype: 2,
    cast: 4, copy: 2, join: 3, rejoin: 3, gather: 1,
    pointwise: 4, reduce: 1, matmul: 3, attention: 3,
    write: 5, index_put: 4,
    custom_read: 4, custom_write: 3, branch: 1,
}  # fmt: skip
FOR_GRADIENTS = {bend_gradient: 4, detach_in_place: 4}
NEED_STRIDES = {
    as_strided: 1, view_as_complex: 3, view_as_dtype: 1, attention: 3,
    custom_read: 3, custom_write: 3, branch: 1,
}  # fmt: skip
