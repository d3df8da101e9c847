"""Real blocks after torchao's `quantize_`."""

import contextlib
import itertools
from functools import partial

import pytest
import torch
from harness import DEVICES, everywhere, relative_error, run_compiled

from benchmarks import blocks, uses
from benchmarks.case import Settings
from fx_fusion._compiler import passes
from fx_fusion._config import current_settings
from fx_fusion._torch import dry_run

BLOCKS = "flux_double flux_single qwen_image wan22_5b ltx2 z_image qwen3_8b".split()  # noqa: SIM905
USES = "fp8_row", "int8"


@pytest.fixture(autouse=True)
def _fused_inference(monkeypatch):
    # On some CPUs torchao shifts its codes to uint8, which gives another graph than a GPU's.
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: False)
    with everywhere(), torch.no_grad():
        yield


def quantised_block(name, use, device="cpu", tiny=True):
    block, args, kwargs = blocks.load(name, device, tiny)
    uses.apply(Settings(device, tiny, (), use=use), [block], partial(block, *args, **kwargs))
    return block, args, kwargs


def after_our_passes(block, args, kwargs, dynamic):
    """The rows, and the graph. It is not run, as the CPU has no fp8 matmul with a scale a row."""
    outcomes, graphs = [], []

    class Traced(Exception):
        pass

    def backend(module, inputs):
        hooks = passes.hooks(current_settings(), {}, outcomes.extend)
        finish = hooks[passes.POST]
        hooks[passes.POST] = lambda graph: (finish(graph), graphs.append(graph))
        dry_run.run_passes_only(module, inputs, hooks)
        return stop

    def stop(*_):
        raise Traced

    with contextlib.suppress(Traced):
        torch.compile(block, backend=backend, dynamic=dynamic, fullgraph=True)(*args, **kwargs)
    return [each.row for each in outcomes], *graphs


def cases():
    for name, symbolic in zip(BLOCKS, itertools.cycle(USES)):  # those are slow to trace
        for use in USES:
            yield pytest.param(name, use, False, marks=[pytest.mark.slow] * (name != "flux_single"))
        yield pytest.param(name, symbolic, True, marks=pytest.mark.slow)
    yield pytest.param("flux_double", "fp8_tensor", False, marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "use", "dynamic"), list(cases()))
def test_no_cast_to_8_bits_is_left(name, use, dynamic):
    block, args, kwargs = quantised_block(name, use)
    layers = sum(type(each) is not torch.nn.Parameter for each in block.parameters())
    rows, graph = after_our_passes(block, args, kwargs, dynamic)
    # An int8 matmul's result is scaled afterwards, so it cannot be written into a joined V.
    joins_v = use == "int8" and name in ("flux_double", "qwen_image")
    assert [x.kind for x in rows if not x.fused and x.kind != "norm"] == ["concat"] * joins_v
    assert sum(row.kind == "quantise" for row in rows) == layers > 0
    cast = torch.ops.prims.convert_element_type.default
    dtypes = {node.args[1] for node in graph.find_nodes(op="call_function", target=cast)}
    assert dtypes.isdisjoint((torch.int8, torch.float8_e4m3fn))


@pytest.mark.parametrize(
    ("use", "device"),
    [
        pytest.param("int8", "cpu", marks=pytest.mark.slow),
        *(
            pytest.param(use, "cuda", marks=DEVICES[1].marks)
            for use in ("int8", "fp8_row", "fp8_tensor")
        ),
    ],
)
def test_a_compiled_block_is_as_accurate_as_under_inductor(use, device):
    # Not the tiny one on a GPU, whose 8-bit matmuls need more than 16 rows.
    tiny = device == "cpu"
    block, args, kwargs = quantised_block("flux_single", use, device, tiny)
    want = blocks.load("flux_single", device, tiny)[0](*args, **kwargs)
    ours, stock = run_compiled(block, *args, **kwargs), torch.compile(block)(*args, **kwargs)
    assert "activation" in ours.ops
    assert relative_error(ours.output, want) <= 1.1 * relative_error(stock, want)
