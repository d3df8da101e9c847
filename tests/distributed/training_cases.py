"""What each rank runs to test data-parallel training."""

import copy

import torch
import torch.distributed as dist
from blocks import Stack, assert_close, block_inputs
from harness import everywhere, ops_called
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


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
