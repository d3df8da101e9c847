"""The code that a GPU would get, from Inductor's real CUDA passes and with no GPU.

def sources():                                  # at the top of a module, as it is pickled
    return generate(model, fake(torch.ones(8)))

forward, backward = on_card(90, sources)
"""

import contextlib
import copy
import functools
import multiprocessing
import os
import subprocess
import tempfile
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from fake_cuda import card
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

needs_a_cuda_build = pytest.mark.skipif(
    torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build of torch"
)


def on_card(arch, function, *args):
    """Calls `function` in a process that takes itself for one with a GPU of sm_`arch`."""
    return _process(arch).submit(_with_plain_errors, function, *args).result()


def _with_plain_errors(function, *args):
    try:
        return function(*args)
    except Exception as error:  # torch's own do not all pickle
        raise RuntimeError(repr(error)) from error


@functools.cache
def _process(arch):
    """torch remembers what a device has answered, so each card has its own."""
    folder = tempfile.TemporaryDirectory(prefix="fx_fusion_fake_cuda_")
    library, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("stand_ins.cpp")
    subprocess.run(["g++", "-shared", "-fPIC", "-o", library, source], check=True)
    preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with folder, mock.patch.dict(os.environ, LD_PRELOAD=preloaded, LD_LIBRARY_PATH=folder.name):
        pool.submit(card.pretend, arch).result()
    return pool


@functools.cache
def _fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True)


def fake(value):
    """With a fake CUDA tensor for each tensor in it. A module is changed in place."""
    if not isinstance(value, torch.nn.Module):
        return tree_map_only(torch.Tensor, _fake_tensor, value)
    for module in value.modules():
        module._buffers.update(fake(dict(module._buffers)))
        for name, x in module.named_parameters(recurse=False):
            module._parameters[name] = torch.nn.Parameter(fake(x.detach()), x.requires_grad)
    return value


def _fake_tensor(x):
    if hasattr(x, "__tensor_flatten__"):
        names, context = x.__tensor_flatten__()
        inner = {name: _fake_tensor(getattr(x, name)) for name in names}
        return type(x).__tensor_unflatten__(inner, context, x.shape, x.stride())
    with _fake_mode():
        empty = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
        return empty.requires_grad_(x.requires_grad)


class _Generated(BaseException):
    """Leaves the compiled function, which cannot run."""


def generate(function, *args, backend="fx_fusion", options=None, dynamic=False, **kwargs):
    """The Python source of the forward, and of the backward if there is one."""
    from torch._inductor.graph import GraphLowering

    sources = []

    def to_module(graph):
        sources.append(graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "none", __file__, []
        return types.SimpleNamespace(call=stop, __file__=__file__, key="none")

    def stop(*_):
        raise _Generated

    @functools.wraps(whole := torch._dynamo.lookup_backend(backend))
    def compile_only(module, inputs):
        name = "config_patches" if backend == "inductor" else "options"
        whole(module, inputs, **{name: copy.copy(options or {})})
        return stop

    torch._dynamo.reset()
    eagerly = {"enable_autograd_cache": False, "force_non_lazy_backward_lowering": True}
    with (
        mock.patch.object(GraphLowering, "_compile_to_module", to_module),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(eagerly),
        contextlib.suppress(_Generated),
    ):
        torch.compile(function, backend=compile_only, dynamic=dynamic, fullgraph=True)(
            *args, **kwargs
        )
    return sources
