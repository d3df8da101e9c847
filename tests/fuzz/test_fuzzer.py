"""A short run of the fuzzer, and faults planted to show that it can fail."""

import functools
import itertools
import math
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
from compare import CRASH, Crash, Difference, Observed, Outcome, compare, differences
from generate import program_named, random_programs
from harness import DEVICES
from judge import judge
from program import Mode, Program
from shrink import shrink
from worker import Worker

from fx_fusion._autograd import requests
from fx_fusion._compiler import inplace, passes, pipeline
from fx_fusion._compiler.ownership import Ownership

on_the_cpu = functools.partial(compare, device="cpu")


def program_of(*statements, name="planted"):
    shapes = [2, 7, 32], [2, 1, 32], [2, 1, 32]
    inputs = tuple((f"x{number}", f"draw({shape})") for number, shape in enumerate(shapes))
    return Program(name, Mode(), inputs, statements, (statements[-1].split()[0],))


SHARES_A_GRADIENT, REPEATS_A_CAST = "program_1_11_0", "program_1_13_6"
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


def faults_of(names):
    verdicts = (each for name in names for each in judge([program_named(name)], on_the_cpu))
    return [place for verdict in verdicts for place in verdict.faults]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["training_41_82_4"], id="a shift is detached before the result is read"),
        pytest.param(["training_41_101_3"], id="a result's strides depend on data"),
        pytest.param(["training_41_115_0"], id="the backward needs an input that is written"),
        pytest.param(["program_42_93_2", "program_42_93_3"], id="a custom op writes a width"),
    ],
)
def test_programs_that_have_found_a_fault(names):
    verdicts = judge([*map(program_named, names)], on_the_cpu)
    assert [verdict.faults for verdict in verdicts if verdict.faults] == []


@pytest.mark.slow
def test_a_random_program_catches_two_leaves_with_one_gradient(monkeypatch):
    assert faults_of([SHARES_A_GRADIENT]) == []
    monkeypatch.setattr(pipeline, "separate_gradients", lambda *_: None)
    monkeypatch.setattr(requests, "_one_for_each", lambda gradient, _: itertools.repeat(gradient))
    assert {"values", "aliasing"} <= {each.split()[0] for each in faults_of([SHARES_A_GRADIENT])}


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older one has no such pass")
def test_a_random_program_catches_a_proof_that_a_later_pass_undoes(monkeypatch):
    def prove_at_once(graph, settings):
        inplace.allow_in_place(graph, settings)
        proved = inplace.calls_in_place(graph)
        monkeypatch.setattr(inplace, "calls_in_place", lambda _: proved)

    assert faults_of([REPEATS_A_CAST]) == []
    monkeypatch.setattr(pipeline, "allow_in_place", prove_at_once)
    assert "values" in {each.split()[0] for each in faults_of([REPEATS_A_CAST])}


def test_a_failing_program_is_shrunk(monkeypatch):
    monkeypatch.setattr(Ownership, "may_overwrite", lambda *args: True)
    (verdict,) = judge([program_of(SITE, "t1 = t0.flip(0)")], on_the_cpu)
    assert (verdict.fused, [*verdict.faults]) == (
        {"adaln"},
        [f"values of x0 in call {n}" for n in (0, 1)],
    )
    assert shrink(verdict, on_the_cpu).programs[0].statements == (SITE,)


def test_falling_back_to_stock_inductor_is_a_failure(monkeypatch):
    def fall_back(*args):
        warnings.warn("fx_fusion is compiling with stock Inductor", stacklevel=1)

    monkeypatch.setitem(passes._OURS, passes.PRE, fall_back)
    (verdict,) = judge([program_of(SITE)], on_the_cpu)
    assert "compiling with stock Inductor" in verdict.faults[CRASH]


def test_a_process_that_dies_is_a_crash():
    with closing(Worker("cpu")) as worker:
        dies = program_of(f"t0 = __import__('signal').raise_signal({signal.SIGKILL:d})")
        (outcome,) = worker.compare([dies], "fx_fusion")
    assert f"the process ended with status -{signal.SIGKILL:d}" in outcome.differences[CRASH].why


@pytest.mark.parametrize(
    ("wrong", "place"),
    [
        (lambda x: (x, x + 0.01), "values of y"),
        (lambda x: (x, x * torch.nan), "values of y"),
        (lambda x: (x, x.double()), "kind of y"),
        (lambda x: (x, x.clone().requires_grad_()), "history of y"),
        (lambda x: (-x, x.clone()), "values of x"),
        (lambda x: (x, x.T.contiguous().T), "strides of y"),
        (lambda x: (x, x[:]), "aliasing of x and y"),
    ],
)
def test_each_kind_of_difference_is_seen(wrong, place):
    x = torch.randn(3, 4)
    got, want = (Observed({"x": a}, {"y": b}) for a, b in (wrong(x), (x, x.clone())))
    assert [*dict(differences(got, want, tolerance=1e-3))] == [place]


def test_gradients_may_share_storage_only_if_they_are_disjoint():
    def places(first, second):
        got = Observed({}, {}, {"a": first, "b": second})
        want = Observed({}, {}, {"a": first.clone(), "b": second.clone()})
        return [*dict(differences(got, want, tolerance=1e-3))]

    x = torch.randn(2, 4)
    assert (places(x[0], x[1]), places(x[0], x[:1])) == ([], ["aliasing of a and b"])


def values(*numbers):
    (found,) = differences(
        *(Observed({}, {"y": torch.tensor(each)}) for each in (numbers, (1, math.inf))), 1e-3
    )
    return dict([found])


@pytest.mark.parametrize(
    ("ours", "stock", "fails"),
    [
        (values(999, math.inf), values(999.1, math.inf), False),
        (values(999, math.inf), values(1.1, math.inf), True),
        (values(999, math.inf), values(999.0, 5), True),
        (values(1, math.nan), values(1, math.nan), False),
        (values(999, math.inf), {CRASH: Crash("TypeError: a")}, True),
        ({"strides of y": Difference("[1]")}, {"strides of y": Difference("[2]")}, True),
        ({CRASH: Crash("TypeError: a")}, {CRASH: Crash("TypeError: b")}, False),
        ({CRASH: Crash("KeyError: a")}, {CRASH: Crash("TypeError: a")}, True),
        ({CRASH: Crash("TypeError: a")}, values(999, math.inf), True),
    ],
)
def test_only_what_stock_inductor_gets_wrong_alike_is_let_off(ours, stock, fails):
    def pretend(programs, backend):
        return [Outcome(stock if backend == "inductor" else ours) for _ in programs]

    (verdict,) = judge([program_of(SITE)], pretend)
    assert bool(verdict.faults) == fails


@pytest.mark.parametrize("place", [CRASH, "values of y"])
def test_programs_that_only_fail_together_are_reported_together(place):
    def pretend(programs, backend):
        fails = backend == "fx_fusion" and len(programs) > 1
        return [Outcome({place: Difference("")} if fails else {}) for _ in programs]

    programs = [program_of(SITE, name=name) for name in ("first", "second")]
    (verdict,) = judge(programs, pretend)
    assert verdict.faults
    assert verdict.programs == programs


@pytest.mark.parametrize(("stocks", "fails"), [("[64]", False), ("[32]", True)])
def test_a_program_that_crashes_stock_inductor_hides_no_other_result(stocks, fails):
    def pretend(programs, backend):
        if backend == "inductor" and any(each.name == "crashes" for each in programs):
            return [Outcome({CRASH: Crash("KeyError: a")}) for _ in programs]
        wrong = {"strides of y": Difference(stocks if backend == "inductor" else "[64]")}
        return [Outcome(wrong if x.name == "odd" and len(programs) > 1 else {}) for x in programs]

    programs = [program_of(SITE, name=name) for name in ("odd", "crashes", "plain")]
    assert any(each.faults for each in judge(programs, pretend)) == fails
