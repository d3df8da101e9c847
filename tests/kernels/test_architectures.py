"""The common kernels compile for every GPU, and fit in registers and shared memory."""

import re
import subprocess
from functools import partial

import cases_backward
import cases_winograd
import pytest
import torch
from cases_adaln import FULL_PRECISION, GATED, SANDWICH
from cases_adaln import case as adaln
from cases_blends import CASES as BLENDS
from cases_block_scales import CASES as BLOCK_SCALES
from cases_norm_rope import ACROSS, HALVES
from cases_norm_rope import case as norm_rope
from cases_sinks import CASES as SINKS
from cases_windows import CASES as WINDOWS
from launches import launches_of
from ninja_build import ninja, one_unit, tool
from workspace import Workspace

from fx_fusion._runtime import nvrtc

pytestmark = pytest.mark.torch_independent

ARCHS = (80, 86, 89, 90, 100, 103, 120)
LEAST_SHARED_BYTES = 99 * 1024  # for one block on sm_86, sm_89 and sm_120

COMMON = {
    "two streams": norm_rope(heads=(24, 24), width=128, tokens=(2, 3)),
    "across heads": norm_rope(heads=(40, 40), width=128, packed=True, **ACROSS),
    "across heads, rotate-half": norm_rope(heads=(32,), width=128, **ACROSS, **HALVES),
    "a table for each head": norm_rope(
        heads=(32,), width=128, table="BSH", half_width=True, in_place=True, **ACROSS, **HALVES
    ),
    "rotate-half in fp16": norm_rope(
        heads=(8,), width=128, dtype=torch.float16, table_dtype=torch.float16, **HALVES
    ),
    "plain": adaln(width=3072, chunked=True),
    "per token": adaln(
        width=5120, given=GATED, per=(2, 3), table=True, chunked=True, dtypes=FULL_PRECISION
    ),
    "sandwich": adaln(width=3840, norm="rms", **SANDWICH),
    "widest at full speed": adaln(width=16384, given=GATED),
    "widest concatenation": SINKS["attention_beside_packed_swiglu"],
    "groups of e4m3": SINKS["three_groups"],
    "e5m2 that may overflow": SINKS["product_then_sum"],
    "int32 to int8": SINKS["int32_branches_to_int8"],
    "MXFP8 from AdaLN": BLOCK_SCALES["streams_in_powers_of_two"],
    "NVFP4 from a GELU": BLOCK_SCALES["wide_four_bits"],
    "the merge of two attentions": BLENDS["rows_in_place"],
    "every sum of a gated site": partial(
        cases_backward.stored_and_summed,
        partial(cases_backward.rows_with_biases, width=3072, dtype=torch.bfloat16),
    ),
    "backward of a GELU": cases_backward.CASES["gelu_tanh"],
    "sums of runs": cases_backward.CASES["runs_of_three_lengths"],
    "a window behind a cache": WINDOWS["cached_frames_and_wider_channels"],
    "a window of groups": WINDOWS["group_statistics_as_operands"],
    "a reflected window": WINDOWS["a_kept_residual_within_reflections"],
    "moments": WINDOWS["moments_of_a_kept_sum"],
}
BACKWARD = {
    "heads": cases_backward.two_streams,
    "across heads": partial(cases_backward.across_heads, heads=40),
    "gated": partial(cases_backward.gated, width=3072),
    "sandwich": partial(cases_backward.sandwich, width=3840),
}
WINOGRAD = cases_winograd.case((1, 4, 2, 2, 512), 256, [0, 1, 1], depth=[3])
WINOGRAD_STEPS = "peaks", "filter planes", "pixel planes", "from planes"


@pytest.fixture(scope="module")
def launches():
    space = partial(Workspace, "cpu", checking=False)
    backward = [launches_of(partial(cases_backward.run, x, space()))[1] for x in BACKWARD.values()]
    common = launches_of(lambda: [case(space()) for case in COMMON.values()])
    return backward + launches_of(partial(WINOGRAD, space())) + common


@pytest.fixture
def known_archs():
    if reason := nvrtc.why_unavailable():
        pytest.skip(reason)
    return [arch for arch in range(80, 200) if nvrtc.target_for(arch) == f"sm_{arch}"]


def assert_fits(log):
    """Reads what `ptxas -v` says of each kernel."""
    reports = dict(re.findall(r"entry function 'kernel_(\d+)'(.*?Used [^\n]*)", log, re.DOTALL))
    names = [*(f"backward of {name}" for name in BACKWARD), *WINOGRAD_STEPS, *COMMON]
    assert len(reports) == len(names), log
    faults = []
    for index, name in enumerate(names):
        report = reports[str(index)]
        sizes = {what: int(n) for n, what in re.findall(r"(\d+) bytes (\w+ ?\w*)", report)}
        # A stack frame without spills is an array that did not stay in registers.
        local = sizes["spill stores"] + sizes["spill loads"] + sizes["stack frame"]
        if local or sizes.get("smem", 0) > LEAST_SHARED_BYTES:
            faults.append(f"{name}: {sizes}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == 90 else pytest.mark.slow) for arch in ARCHS]
)
def test_nvrtc(launches, known_archs, arch):
    if arch not in known_archs:
        pytest.skip(f"NVRTC {nvrtc.version()} does not know sm_{arch}")
    source = one_unit(launches, nvrtc.INCLUDE_DIR)
    image, log = nvrtc.compile_source(source, f"sm_{arch}", "--ptxas-options=-v")
    assert image.startswith(b"\x7fELF")
    assert_fits(log)


@pytest.mark.parametrize("arch", [80, 120])  # NVRTC, which users run, gets all of them
@pytest.mark.slow
def test_nvcc(launches, tmp_path, arch):
    nvcc = tool("nvcc")
    if f"sm_{arch}" not in subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc does not know sm_{arch}")
    (tmp_path / "kernels.cu").write_text(one_unit(launches, nvrtc.INCLUDE_DIR))
    options = f"-std=c++17 -arch=sm_{arch} -Xptxas -v -I'{nvrtc.INCLUDE_DIR}'"
    rule = ["rule nvcc", f"  command = {nvcc} {options} -cubin $in -o $out"]
    assert_fits(ninja(tmp_path, [*rule, "build kernels.cubin: nvcc kernels.cu"]))


def test_an_unknown_newer_gpu_gets_ptx(launches, known_archs):
    ptx = nvrtc.build(launches[-1].source, max(known_archs) + 10)
    # The driver reads PTX up to a NUL, and takes only a target without a suffix to later chips.
    assert ptx.index(b"\0") == len(ptx) - 1
    assert f".target sm_{max(known_archs)}\n".encode() in ptx
    assert f".entry {launches[-1].name}(".encode() in ptx


@pytest.mark.gpu
def test_ptx_loads_and_runs(monkeypatch):
    from fx_fusion._runtime import driver

    if tuple(map(int, driver.driver_version().split("."))) < nvrtc.version():
        pytest.skip("this driver is too old for the PTX of this NVRTC")
    # From sm_90 on a launch begins early, and PTX for an older chip has no wait to go with that.
    target, targets = f"compute_{min(nvrtc.arch_of(torch.cuda.current_device()), 90)}", []
    monkeypatch.setattr(nvrtc, "target_for", lambda arch: targets.append(arch) or target)
    adaln(width=1384, given=GATED)(Workspace("cuda"))  # a width that no other test has loaded
    assert targets
