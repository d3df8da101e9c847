"""Has torch take this process for one with a given GPU, as far as Inductor's code generation."""

import ctypes
import sys
import types
import warnings

import torch
from torch._subclasses import fake_tensor
from torch.utils import _triton

# The number of SMs, their threads, and a block's shared memory: an L40S, H100, B200 and RTX 5090.
CARDS = {
    89: (142, 1536, 101376),
    90: (132, 2048, 232448),
    100: (148, 2048, 232448),
    120: (170, 1536, 101376),
}


def pretend(arch):
    """This cannot be undone."""
    assert "torch._dynamo" not in sys.modules, "it has kept torch's own answers"
    _answer_for_the_device(arch)
    _answer_for_triton(arch)
    torch.nn.functional.scaled_dot_product_attention = _attention
    # Each of these would run a kernel.
    torch._inductor.config.shape_padding = False
    torch._inductor.config.joint_graph_constant_folding = False
    # With no device, a fake mode gives torch's C++ stand-ins, all of which autograd then visits.
    with fake_tensor.FakeTensorMode():
        torch.empty(1, device="cuda:0")
    ctypes.c_int.in_dll(ctypes.CDLL(None), "fake_device_count").value = 16
    warnings.filterwarnings("error", "fx_fusion")


def _answer_for_the_device(arch):
    sms, threads, shared = CARDS[arch]
    major, minor = divmod(arch, 10)
    name = f"a pretended sm_{arch}"
    properties = types.SimpleNamespace(
        name=name, gcnArchName=name, major=major, minor=minor, warp_size=32,
        multi_processor_count=sms, max_threads_per_multi_processor=threads,
        max_threads_per_block=1024, regs_per_multiprocessor=2**16,
        shared_memory_per_block=48 << 10, shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + 1024, L2_cache_size=48 << 20,
        total_memory=32 << 30, clock_rate=2_000_000, memory_clock_rate=2_000_000,
        memory_bus_width=512,
    )  # fmt: skip
    answers = {
        "is_available": False,  # or torch would use the device for real
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": name,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "_lazy_init": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, _always(answer))
    torch.accelerator.is_available = _always(False)
    torch._C._cuda_getDeviceCount = _always(0)
    fake_tensor.init_gpu_context = _always(None)
    select = torch._C._select_conv_backend
    torch._C._select_conv_backend = lambda input, *args, **kwargs: (
        torch._C._ConvBackend.Cudnn if input.is_cuda else select(input, *args, **kwargs)
    )


def _answer_for_triton(arch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    _triton.has_triton = _always(True)
    _triton.has_triton_for_device = lambda device: str(device) != "cpu"
    _triton.triton_hash_with_backend = _always(f"sm_{arch}")
    _triton.triton_backend = _always(make_backend(GPUTarget("cuda", arch, 32)))


def _always(answer):
    return lambda *args, **kwargs: answer


_stock_attention = torch.nn.functional.scaled_dot_product_attention


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """torch asks the device which back end to take. This is cuDNN, its choice on Hopper."""
    if not query.is_cuda:
        return _stock_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    arguments = query, key, value, attn_mask, torch.is_grad_enabled(), dropout_p, is_causal, False
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    return attend(*arguments, scale=options.get("scale"))[0]
