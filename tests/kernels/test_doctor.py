"""`python -m fx_fusion doctor`."""

import contextlib
import functools
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from host_rig import Rig
from launches import launches_of

import fx_fusion
from fx_fusion import _doctor, ops


def run_doctor():
    command = [sys.executable, "-m", "fx_fusion", "doctor"]
    root = Path(fx_fusion.__file__).parent.parent
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)


def test_without_a_gpu_it_says_that_no_kernel_ran(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run_doctor()
    assert done.returncode == 1, done.stderr
    assert torch.__version__ in done.stdout
    assert "NVRTC" in done.stdout
    assert "No kernel ran." in done.stdout


@pytest.mark.parametrize(
    ("cuda", "bindings", "cure"),
    [
        (None, None, "Install a CUDA build of torch"),
        ("12.8", None, '-m pip install "cuda-bindings==12.*"\n'),
        ("13.0", None, '-m pip install "cuda-bindings==13.*"\n'),
        ("12.8", object(), 'install "cuda-bindings==12.*" "nvidia-cuda-nvrtc-cu12==12.8.*"\n'),
        ("13.0", object(), 'install "cuda-bindings==13.*" "nvidia-cuda-nvrtc==13.0.*"\n'),
    ],
)
def test_without_nvrtc_it_says_what_to_install(cuda, bindings, cure, monkeypatch, capsys):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", bindings)  # None fails the import
    monkeypatch.setattr(_doctor.nvrtc, "why_unavailable", lambda: "missing")
    assert not _doctor.doctor()
    assert cure in capsys.readouterr().out


@pytest.mark.gpu
def test_on_a_gpu_every_kernel_passes():
    done = run_doctor()
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in (
        "driver",
        torch.cuda.get_device_name(0),
        "norm_rope",
        "adaln",
        "quantise",
        "All kernels",
    ):
        assert expected in done.stdout


@pytest.mark.torch_independent
def test_the_kernels_own_results_pass(monkeypatch, capsys, tmp_path):
    """The host rig stands in for the GPU, or the doctor would compare a reference with itself."""
    rig = Rig(tmp_path, launches_of(lambda: _doctor.check_kernels("cpu")))
    capsys.readouterr()
    places = itertools.cycle([rig.running, contextlib.nullcontext])  # the device, the reference

    def in_turn(op, *args, **kwargs):
        with next(places)():
            return op(*args, **kwargs)

    for name in ("norm_rope", "adaln"):
        monkeypatch.setattr(ops, name, functools.partial(in_turn, getattr(ops, name)))
    assert _doctor.check_kernels("cpu")
    assert capsys.readouterr().out.count(": ok") == 21


def test_a_wrong_result_fails_with_advice(monkeypatch, capsys):
    adaln = ops.adaln
    monkeypatch.setattr(ops, "adaln", lambda x, *a, **k: adaln(x + torch.randn_like(x), *a, **k))
    assert not _doctor.check_kernels("cpu")
    printed = capsys.readouterr().out
    assert (printed.count(": ok"), printed.count("FAILED")) == (18, 3)
    assert "report this output" in printed
