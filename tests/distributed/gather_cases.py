"""What each rank runs to test the rotation of shards. Every rank holds values of its own."""

import torch
import torch.distributed as dist
from blocks import (
    BATCH,
    HEAD,
    HEADS,
    TOKENS,
    WIDTH,
    assert_close,
    attend,
    check,
    heads,
    norm_rope,
    projection,
    rms_norm,
    rope,
    steps,
    tables,
)
from harness import Compiled, everywhere, run_compiled
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import fx_fusion


def gather(x, dim, group=None):
    """Before torch 2.13, `all_gather_tensor` breaks the graph for any dimension but 0."""
    group = group or dist.group.WORLD
    if torch.__version__ >= "2.13" or dim == 0:
        return collectives.all_gather_tensor(x.contiguous(), dim, group)
    stacked = collectives.all_gather_tensor(x.contiguous(), 0, group)
    return torch.cat(stacked.chunk(group.size()), dim)


def outline(compiled):
    """The gathers and our ops in the generated code."""
    names = {
        "all_gather_into_tensor": "gather",
        "norm_rope_": "norm_rope_",
        "norm_rope": "norm_rope",
    }
    return [names[step] for step in steps(compiled) if step in names]


def inputs(tokens=TOKENS, parts=1):
    return torch.randn(BATCH, tokens, WIDTH), projection(parts=parts), *tables(tokens=tokens)


def attention(x, weight, cos, sin):
    q, k, v = map(heads, (x @ weight).chunk(3, -1))
    k = rope(gather(rms_norm(k), 1), gather(cos, 0), gather(sin, 0))
    return attend(norm_rope(q, cos, sin), k, gather(v, 1))


def run_attention(dynamic):
    args = inputs(7, parts=3)
    if dynamic:
        for tensor, dim in zip(args, (1, None, 0, 0), strict=True):
            torch._dynamo.mark_dynamic(tensor, [] if dim is None else dim)
    compiled = torch.compile(attention, backend="fx_fusion", fullgraph=True)
    with everywhere(), torch.no_grad():
        output, (code,) = run_and_get_code(compiled, *args)
        assert_close(output, attention(*args))
        with torch.compiler.set_stance("fail_on_recompile"):
            args = inputs(11 if dynamic else 7, parts=3)
            assert_close(compiled(*args), attention(*args))
    return outline(Compiled(output, code))


def run_with_one_cold_cache():
    """As when a new node joins a job."""
    run_attention(False)
    torch._dynamo.reset()
    counters.clear()
    with torch.compiler.config.patch(cache_key_tag="cold" if dist.get_rank() else ""):
        found = run_attention(False)
    return found, counters["inductor"]["fxgraph_cache_hit"]


# Each of these needs one gather for each rotation.


def batch_of_one(k, cos, sin):
    return rope(gather(k[:1], 1), gather(cos[None], 1), gather(sin[None], 1))


def heads_first(k, cos, sin):
    return rope(gather(k.transpose(1, 2), 2), gather(cos[:, 0], 0), gather(sin[:, 0], 0))


def tokens_first_on_the_wire(k, cos, sin):
    return rope(gather(k.transpose(0, 1), 0).transpose(0, 1), gather(cos, 0), gather(sin, 0))


def flat_heads_and_adjacent_pairs(k, cos, sin):
    x, cos, sin = heads(gather(k.flatten(2), 1)), gather(cos, 0), gather(sin, 0)
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-b, a], -1).flatten(-2) * sin


def one_complex_table(k, cos, sin):
    pairs = torch.view_as_complex(gather(k, 1).unflatten(-1, (-1, 2)))
    table = torch.view_as_complex(gather(cos, 0).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * table).flatten(-2)


def partial_rotation_by_half_of_one_table(k, cos, sin):
    k, (cos, sin) = gather(k, 1), gather(cos, 0).chunk(2, -1)
    return torch.cat([rope(k[..., : HEAD // 2], cos, sin), k[..., HEAD // 2 :]], -1)


def tables_made_after_the_gather_of_the_keys(k, cos, sin):
    return rope(gather(k, 1), gather(cos.cos(), 0), gather(cos.sin(), 0))


def two_layers_share_the_tables(k, cos, sin):
    cos, sin = gather(cos, 0), gather(sin, 0)
    first = rope(gather(k, 1), cos, sin)
    return first, rope(gather(first[:, ::2].sin(), 1), cos, sin)


def the_result_is_gathered_and_rotated_again(k, cos, sin):
    once = rope(gather(k, 1), gather(cos, 0), gather(sin, 0))
    return rope(gather(once, 1), *(gather(each.repeat(2, 1, 1), 0) for each in (cos, sin)))


def gathered_into_lists(k, cos, sin):
    def joined(x, dim):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts, dim)

    return rope(joined(k, 1), joined(cos, 0), joined(sin, 0))


MOVABLE = [
    batch_of_one,
    heads_first,
    tokens_first_on_the_wire,
    flat_heads_and_adjacent_pairs,
    one_complex_table,
    partial_rotation_by_half_of_one_table,
    tables_made_after_the_gather_of_the_keys,
    two_layers_share_the_tables,
    the_result_is_gathered_and_rotated_again,
    gathered_into_lists,
]

# Each of these needs all three of its gathers.


def keys_also_read_unrotated(k, cos, sin):
    k = gather(k, 1)
    return rope(k, gather(cos, 0), gather(sin, 0)), k


def tables_also_read_elsewhere(k, cos, sin):
    cos, sin = gather(cos, 0), gather(sin, 0)
    return rope(gather(k, 1), cos, sin), cos, sin


def norm_behind_the_gather(k, cos, sin):
    return norm_rope(gather(k, 1), gather(cos, 0), gather(sin, 0), cos[0, 0])


def tables_in_another_order(k, cos, sin):
    cos, sin = (gather(each[:, None], 1).flatten(0, 1) for each in (cos, sin))
    return rope(gather(k, 1), cos, sin)


def heads_gathered_against_tokens(k, cos, sin):
    """There are as many heads as tokens, so that no shape tells the two apart."""
    k = torch.cat([k[:, :HEADS], k[:, -HEADS:]], 1)
    return rope(gather(k, 2), gather(cos[:HEADS], 0), gather(sin[:HEADS], 0))


def channels_gathered(k, cos, sin):
    return rope(gather(k, 3), gather(cos, 2), gather(sin, 2))


def shifted_by_a_token(k, cos, sin):
    return rope(gather(k, 1)[:, 1:], gather(cos, 0)[:-1], gather(sin, 0)[:-1])


def a_table_waits_for_a_later_collective(k, cos, sin):
    k = gather(k, 1)
    cos = collectives.all_reduce(cos, "sum", dist.group.WORLD)
    return rope(k, gather(cos, 0), gather(sin, 0))


FIXED = [
    keys_also_read_unrotated,
    tables_also_read_elsewhere,
    norm_behind_the_gather,
    tables_in_another_order,
    heads_gathered_against_tokens,
    channels_gathered,
    shifted_by_a_token,
    a_table_waits_for_a_later_collective,
]


def keys_and_tables():
    return torch.randn(BATCH, TOKENS, HEADS, HEAD), *tables()


def run_together(cases):
    """In one graph, as compiling is what takes the time."""

    def model(inputs):
        return [case(*args) for case, args in zip(cases, inputs, strict=True)]

    return outline(check(model, [keys_and_tables() for _ in cases], fullgraph=True))


def run_with_the_size_of_a_table():
    def model(k, cos, sin):
        cos, sin = gather(cos, 0), gather(sin, 0)
        k = rope(gather(k, 1), cos, sin)
        return k.reshape(BATCH, cos.shape[0], -1) * cos.numel(), torch.arange(len(sin))

    args = keys_and_tables()
    for tensor, dim in zip(args, (1, 0, 0), strict=True):
        torch._dynamo.mark_dynamic(tensor, dim)
    return outline(check(model, *args, fullgraph=True))


def run_dtensors():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def model(*shards):
        pairs = zip(shards, (1, 0, 0), strict=True)
        return rope(*(DTensor.from_local(x, mesh, [Shard(dim)]).full_tensor() for x, dim in pairs))

    return outline(check(model, *keys_and_tables(), fullgraph=True))


def rotated(k, cos, sin):
    return rope(gather(k, 1), gather(cos, 0), gather(sin, 0))


def run_in_bfloat16():
    k, cos, sin = keys_and_tables()
    compiled = run_compiled(rotated, k.bfloat16(), cos, sin)
    torch.testing.assert_close(compiled.output, rotated(k.bfloat16(), cos, sin))
    return outline(compiled)


def run_with_other_strides():
    """Rank 1 alone has them."""
    k, cos, sin = keys_and_tables()
    if dist.get_rank():
        k = k.transpose(1, 2).contiguous().transpose(1, 2)
    return outline(check(rotated, k, cos, sin))


def run_plainly(**options):
    return outline(check(rotated, *keys_and_tables(), **options))


def run_with_options():
    with everywhere():
        return run_plainly(options=fx_fusion.options())


def rotating_shards(function, *args):
    with fx_fusion.config.patch(rotate_shards=True):
        return function(*args)


def run_training():
    k, cos, sin = keys_and_tables()
    k.requires_grad_()

    def loss(k, cos, sin):
        return rotated(k, cos, sin).square().sum()

    with everywhere():
        value, (code, *_) = run_and_get_code(torch.compile(loss, backend="fx_fusion"), k, cos, sin)
        assert_close(torch.autograd.grad(value, k), torch.autograd.grad(loss(k, cos, sin), k))
    return outline(Compiled(value, code))
