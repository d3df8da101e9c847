"""What each rank runs to test the fusions in sequence-parallel and tensor-parallel models."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from blocks import (
    BATCH,
    HEAD,
    TOKENS,
    WIDTH,
    Norm,
    assert_close,
    attend,
    check,
    heads,
    modulate,
    norm_rope,
    projection,
    rope,
    steps,
    tables,
)
from harness import Compiled, everywhere, relative_error, run_compiled
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TOKEN_DIMS = {
    "wan": {"hidden_states": 2},
    "flux": {"hidden_states": 1, "encoder_hidden_states": 1, "img_ids": 0, "txt_ids": 0},
}


def run_ulysses(name, whole):
    """Our ops and the number of all-to-alls, under diffusers' context parallelism."""
    import diffusers
    from zoo import ZOO

    torch.manual_seed(0)
    model, inputs = ZOO[name]("cpu", torch.float32)
    for key, dim in TOKEN_DIMS[name].items():  # an even number of tokens
        inputs[key] = inputs[key].narrow(dim, 1, inputs[key].shape[dim] - 1).contiguous()
    want = model(**inputs)[0]
    names = ("ring", "ulysses")
    mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=names)
    config = diffusers.ContextParallelConfig(ulysses_degree=dist.get_world_size(), mesh=mesh)
    with (  # diffusers takes an accelerator for granted
        mock.patch("torch._C._get_accelerator", lambda: torch.device("cpu")),
        mock.patch("torch.accelerator.device_count", lambda: 1),
    ):
        model.enable_parallelism(config=config)
    if whole:
        model.compile(backend="fx_fusion")
    else:
        model.compile_repeated_blocks(backend="fx_fusion")
    with everywhere(), torch.no_grad():
        got, sources = run_and_get_code(lambda: model(**inputs, return_dict=False)[0])
    assert relative_error(got, want) < 2e-5
    code = "\n".join(sources)
    return Compiled(got, code).ops, code.count("= torch.ops._c10d_functional.all_to_all_single")


class Attention(nn.Module):
    def __init__(self, across_heads):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.across_heads = across_heads
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6) if across_heads else Norm(1e-6)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, scale, cos, sin):
        normed = modulate(x, scale, scale)
        q, k = (rope(self.normalise(each(normed)), cos, sin) for each in (self.q, self.k))
        return modulate(x + scale * self.out(attend(q, k, heads(self.v(normed)))), scale, scale)

    def normalise(self, x):
        if not self.across_heads:
            return self.norm(heads(x))
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.norm.eps) * self.norm.weight
        return heads(x.to_local() if isinstance(x, DTensor) else x)


def run_tensor_parallel(across_heads):
    torch.manual_seed(0)
    whole, mesh = Attention(across_heads), init_device_mesh("cpu", (dist.get_world_size(),))
    args = torch.randn(BATCH, TOKENS, WIDTH), torch.randn(BATCH, 1, WIDTH), *tables()
    plan = {name: ColwiseParallel(use_local_output=not across_heads) for name in "qk"}
    plan |= {"v": ColwiseParallel(), "out": RowwiseParallel()}
    sharded = parallelize_module(copy.deepcopy(whole), mesh, plan)
    if across_heads:
        sharded.norm.weight = nn.Parameter(distribute_tensor(whole.norm.weight, mesh, [Shard(0)]))
    compiled = run_compiled(sharded, *args, compile_options={"fullgraph": True})
    assert_close(compiled.output, whole(*args))
    return compiled.ops, forms_with_a_norm(compiled)


def forms_with_a_norm(compiled):
    calls = [line for line in compiled.code.splitlines() if "fx_fusion.norm_rope" in line]
    return sum("Norm(" in line for line in calls if not line.lstrip().startswith("#"))


def run_norm_reduced_by_hand():
    def model(x, weight, cos, sin):
        q = heads(x @ weight)
        squares = collectives.all_reduce(q.square().mean(-1, keepdim=True), "sum", dist.group.WORLD)
        return rope(q * torch.rsqrt(squares + 1e-6), cos, sin)

    compiled = check(model, torch.randn(BATCH, TOKENS, WIDTH), projection(), *tables())
    return compiled.ops, forms_with_a_norm(compiled)


def _sent_and_rotated(y, cos, sin):
    sent = collectives.all_gather_tensor(y, 0, dist.group.WORLD)
    return norm_rope(heads(y), cos, sin).sum(1), sent


def _reduced_and_rotated(y, cos, sin):
    return norm_rope(heads(y), cos, sin).sum(1), collectives.all_reduce(y, "sum", dist.group.WORLD)


def _another_part_is_sent(y, cos, sin):
    sent = collectives.all_to_all_single(y[1], None, None, dist.group.WORLD)
    return norm_rope(heads(y[:1]), cos, sin).sum(1), sent


def _received_and_rotated(y, cos, sin):
    return norm_rope(heads(collectives.all_reduce(y, "sum", dist.group.WORLD)), cos, sin)


def _rotated_and_then_reduced(y, cos, sin):
    return collectives.all_reduce(norm_rope(heads(y), cos, sin), "sum", dist.group.WORLD)


def _a_part_rotated_and_then_reduced(y, cos, sin):
    q = norm_rope(heads(y[1:]), cos, sin)
    return collectives.all_reduce(q, "sum", dist.group.WORLD) + y[0, 0, :HEAD]


IN_USE = [_sent_and_rotated, _reduced_and_rotated, _another_part_is_sent, _received_and_rotated]
FREE = [_rotated_and_then_reduced, _a_part_rotated_and_then_reduced]


def run_interleaved_collectives():
    """One launch for Q and K would have to put off the collective of Q until after that of V."""

    def model(x, weight, cos, sin):
        q = collectives.all_reduce(norm_rope(heads(x), cos, sin), "sum", dist.group.WORLD)
        v = collectives.all_gather_tensor(x, 0, dist.group.WORLD)
        return q, v, norm_rope(heads(v[:BATCH] @ weight), cos, sin)

    with everywhere(norm_rope=dist.get_rank() == 0):
        found = steps(check(model, torch.randn(BATCH, TOKENS, WIDTH), projection(), *tables()))
    return [step.rstrip("_") for step in found if step.startswith(("all_", "norm_rope"))]


def run_beside_collectives(cases):
    def model(x, weights, tables):
        return [case(x @ w, *own) for case, w, own in zip(cases, weights, tables, strict=True)]

    weights, own = [projection() for _ in cases], [tables() for _ in cases]
    found = steps(check(model, torch.randn(BATCH, TOKENS, WIDTH), weights, own))
    return [step for step in found if step.startswith("norm_rope")]
