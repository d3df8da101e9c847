"""A short run of the fuzzer, and faults planted to show that it can fail."""

import functools
import re
import signal
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import pytest
import torch
from blocks import python_environment
from compare import CRASH, Observed, Outcome, compare, differences
from generate import random_programs
from harness import DEVICES
from judge import judge
from program import Mode, Program
from shrink import shrink
from worker import Worker

from fx_fusion._compiler.ownership import Ownership
from fx_fusion._compiler.passes import FusePass

on_the_cpu = functools.partial(compare, device="cpu")


def program_of(*statements, name="planted"):
    shapes = [2, 7, 32], [2, 1, 32], [2, 1, 32]
    inputs = tuple((f"x{number}", f"draw({shape})") for number, shape in enumerate(shapes))
    return Program(name, Mode(), inputs, statements, (statements[-1].split()[0],))


SITE = "t0 = layer_norm(x0) * (1 + x1) + x2"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_a_short_run_finds_nothing(device):
    script = Path(__file__).with_name("run.py")
    command = [sys.executable, script, "--programs=40", "--seed=0", f"--device={device}"]
    done = subprocess.run(command, env=python_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = re.findall(r"(\d+) programs, (\d+) with a fused op.* (\d+) let off", done.stdout)
    programs, fused, let_off = map(int, counts[-1])
    assert programs == 40
    assert fused >= programs / 4
    assert let_off <= programs / 4


def test_a_seed_gives_the_same_programs():
    assert random_programs(1, 2, count=4) == random_programs(1, 2, count=4)
    assert len({program.statements for program in random_programs(1, 2, count=4)}) == 4


def test_random_programs_catch_a_write_to_what_the_graph_does_not_own(monkeypatch):
    monkeypatch.setattr(Ownership, "may_overwrite", lambda *args: True)
    graphs = (random_programs(0, graph, count=2) for graph in range(20))
    verdicts = (verdict for programs in graphs for verdict in judge(programs, on_the_cpu))
    assert any(place.startswith("values") for verdict in verdicts for place in verdict.faults)


def test_a_failing_program_is_shrunk(monkeypatch):
    monkeypatch.setattr(Ownership, "may_overwrite", lambda *args: True)
    (verdict,) = judge([program_of(SITE, "t1 = t0.flip(0)")], on_the_cpu)
    assert (verdict.fused, [*verdict.faults]) == ({"adaln"}, ["values of x0"])
    assert shrink(verdict, on_the_cpu).programs[0].statements == (SITE,)


def test_falling_back_to_stock_inductor_is_a_failure(monkeypatch):
    def fall_back(*args):
        warnings.warn("fx_fusion is compiling with stock Inductor", stacklevel=1)

    monkeypatch.setattr(FusePass, "run", fall_back)
    (verdict,) = judge([program_of(SITE)], on_the_cpu)
    assert "compiling with stock Inductor" in verdict.faults[CRASH]


def test_a_process_that_dies_is_a_crash():
    with closing(Worker("cpu")) as worker:
        dies = program_of(f"t0 = __import__('signal').raise_signal({signal.SIGKILL:d})")
        (outcome,) = worker.compare([dies], "fx_fusion")
    assert outcome.differences == {CRASH: f"the process ended with status -{signal.SIGKILL:d}"}


@pytest.mark.parametrize(
    ("wrong", "place"),
    [
        (lambda x: (x, x + 0.01), "values of y"),
        (lambda x: (x, x * torch.nan), "values of y"),
        (lambda x: (x, x.double()), "values of y"),
        (lambda x: (-x, x.clone()), "values of x"),
        (lambda x: (x, x.T.contiguous().T), "strides of y"),
        (lambda x: (x, x[:]), "aliasing of x and y"),
    ],
)
def test_each_kind_of_difference_is_seen(wrong, place):
    x = torch.randn(3, 4)
    got, want = (Observed({"x": a}, {"y": b}) for a, b in (wrong(x), (x, x.clone())))
    assert [*dict(differences(got, want, tolerance=1e-3))] == [place]


@pytest.mark.parametrize(
    ("ours", "stock", "fails"),
    [
        ("values of y", "values of y", False),
        ("values of y", CRASH, False),
        ("values of y", "strides of y", True),
        (CRASH, CRASH, False),
        (CRASH, "strides of y", True),
    ],
)
def test_only_what_stock_inductor_gets_wrong_is_let_off(ours, stock, fails):
    def pretend(programs, backend):
        return [Outcome({stock if backend == "inductor" else ours: ""}) for _ in programs]

    (verdict,) = judge([program_of(SITE)], pretend)
    assert bool(verdict.faults) == fails


@pytest.mark.parametrize("place", [CRASH, "values of y"])
def test_programs_that_only_fail_together_are_reported_together(place):
    def pretend(programs, backend):
        fails = backend == "fx_fusion" and len(programs) > 1
        return [Outcome({place: ""} if fails else {}) for _ in programs]

    programs = [program_of(SITE, name=name) for name in ("first", "second")]
    (verdict,) = judge(programs, pretend)
    assert verdict.faults
    assert verdict.programs == programs
