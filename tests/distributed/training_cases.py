"""What each rank runs to test training on several."""

import copy

import torch
import torch.distributed as dist
from blocks import Stack, assert_close, block_inputs, modulate, norm_rope, rms_norm, rope
from harness import everywhere, ops_called
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves
from trained import Graphs


def _with_ddp(model):
    """Buckets this small make Dynamo cut the graph at each of them."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1 << 14  # Dynamo needs the first to be the smallest
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.03)
    return torch.compile(wrapped, backend="fx_fusion")


def _with_fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        block.compile(backend="fx_fusion")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run_data_parallel(way):
    """The kinds of backward kernel that ran. Each rank has its own data, and takes two batches."""
    batches = [block_inputs() for _ in range(2)]
    torch.manual_seed(0)
    eager = copy.deepcopy(model := Stack(2))
    parallel = {"ddp": _with_ddp, "fsdp": _with_fsdp}[way](model)

    def accumulate(run, batch):
        run(*batch).square().mean().backward()

    with everywhere():
        accumulate(parallel, batches[0])
        called = ops_called(accumulate, parallel, batches[1])
    for batch in batches:
        accumulate(eager, batch)
    for ours, own in zip(model.parameters(), eager.parameters(), strict=True):
        dist.all_reduce(own.grad)
        whole = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        assert_close(whole, own.grad / dist.get_world_size())
    return sorted({name for name in called if name.endswith("_backward")})


def _heads(q, gain, cos, sin):
    return norm_rope(q, cos, sin, gain)


def _local_rope(q, gain, cos, sin):
    return rope(rms_norm(q, gain).to_local(), cos.to_local(), sin.to_local())


def _partly_local(q, gain, cos, sin):
    """The gain's gradient is not summed over the ranks."""
    return rms_norm(q).to_local() * (1 + gain.to_local())


def _stream(x, y, gate, scale):
    total = x + gate * y
    return total, modulate(total, scale, gate)


_Q, _TABLE, _X, _ROW = (2, 6, 4, 16), (6, 1, 16), (2, 6, 32), (2, 1, 32)
_SHARDED = {
    "heads": (_heads, {_Q: 2}, [_Q, (16,), _TABLE, _TABLE]),
    "tokens, with whole tables": (_heads, {_Q: 1}, [_Q, (16,), _TABLE, _TABLE]),
    "a local rotation": (_local_rope, {_Q: 2}, [_Q, (16,), _TABLE, _TABLE]),
    "a local gain": (_partly_local, {_Q: 2}, [_Q, (16,), _TABLE, _TABLE]),
    "a stream by tokens": (_stream, {_X: 1}, [_X, _X, _ROW, _ROW]),
    "a whole stream": (_stream, {}, [_X, _X, _ROW, _ROW]),
    "uneven heads": (_heads, {(2, 6, 3, 16): 2}, [(2, 6, 3, 16), (16,), _TABLE, _TABLE]),
    "channels": (_stream, {_X: 2, _ROW: 2}, [_X, _X, _ROW, _ROW]),
}


def run_dtensors():
    """For each case, the backward kernels that ran. Every gradient is checked against eager's."""
    mesh, found = init_device_mesh("cpu", (dist.get_world_size(),)), {}
    torch.manual_seed(0)

    def whole(x):
        return x.full_tensor() if isinstance(x, DTensor) else x

    def results_and_gradients(run, args):
        results = tree_leaves(run(*args))
        sum(whole(each).sin().sum() for each in results).backward()
        gradients = [whole(x.grad) for x in args if x.grad is not None]
        for x in args:
            x.grad = None
        return [whole(x) for x in results], gradients

    for name, (function, dims, shapes) in _SHARDED.items():
        args = [
            distribute_tensor(torch.randn(x), mesh, [Shard(dims[x]) if x in dims else Replicate()])
            for x in shapes
        ]
        args = [x.requires_grad_(x.shape != _TABLE) for x in args]
        graphs = Graphs()
        compiled = torch.compile(function, backend=graphs, dynamic=False, fullgraph=True)
        assert_close(*(results_and_gradients(each, args) for each in (compiled, function)))
        found[name] = graphs.kernels
    return found
