"""Skips what cannot run here, and keeps each run and each test apart from the others."""

import gc
import logging
import os
import shutil
import tempfile

import pytest
import torch
from fuzz import cpp_kernels


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    # With a warm cache neither our pass nor NVRTC would run, and a test would prove nothing.
    root = tempfile.mkdtemp(prefix="fx_fusion_tests_")
    config.add_cleanup(lambda: shutil.rmtree(root, ignore_errors=True))
    os.environ["FX_FUSION_CACHE_DIR"] = os.path.join(root, "kernels")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(root, "inductor")
    os.environ["PYTHONWARNINGS"] = "error:fx_fusion failed"  # for the processes that tests start
    # Inductor's scalar C++ builds in half the time, and spares each process a probe of the CPU.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    os.environ["SYMPY_CACHE_SIZE"] = "100000"  # for workers. Symbolic tracing outgrows the default
    if not torch.cuda.is_available():
        # The pool of compile workers only serves Triton, and can take minutes to shut down.
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
    # Once pytest has hooked this logger, torch prints every graph for it, several times over.
    logging.getLogger("torch.__trace").addHandler = lambda handler: None
    logging.getLogger("torch.__trace").handlers = []


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        elif item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all that was imported.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _roomy_stack(request, monkeypatch):
    """CPython maps and unmaps its stack in 16 kB chunks, which deep tracing crosses all the time.

    A huge frame gets a chunk of twice its size, and later frames fit in the rest.
    """
    test = request.node.obj

    def call(**arguments):
        return test(**arguments)

    call.__code__ = call.__code__.replace(co_stacksize=2**17)
    monkeypatch.setattr(request.node, "obj", call)


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch._dynamo.reset()
    # An export leaves this filled, and it is part of every cache key.
    torch._inductor.config.aot_inductor.metadata.clear()
    with cpp_kernels.built_together():
        yield


@pytest.fixture
def whether_or_not_it_pays(monkeypatch):
    """Fuses all that is recognised, so that a test sees the values of each rewrite."""
    monkeypatch.setattr("fx_fusion._compiler.decide.why_slower", lambda *site: None)


@pytest.fixture
def without_codegen(monkeypatch):
    """Inductor stops before its code generation. Gives our ops in each graph that then runs."""
    from final_graphs import compile_without_codegen, names_of
    from torch._inductor import compile_fx

    stock, ops = compile_fx.compile_fx, []

    def compile_graph(module, inputs, *inner, **options):
        if "inner_compile" in options:  # a dry run
            return stock(module, inputs, **options)
        note = lambda calls, is_backward: ops.append(names_of(calls))  # noqa: E731
        return compile_without_codegen(module, inputs, options["config_patches"], note)

    monkeypatch.setattr(compile_fx, "compile_fx", compile_graph)
    return ops
