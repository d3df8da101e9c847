"""Our passes take time in proportion to the graph. Calls are counted, as a clock is noisy."""

import contextlib
import gc
import sys

import pytest
import torch
from blocks import BATCH, HEAD, WIDTH, attend, heads, modulate, norm_rope
from harness import everywhere

import fx_fusion
from fx_fusion._torch import dry_run
from fx_fusion.patterns.algebra.unproved import Unproved


def writes(x, weight, count):
    out = torch.empty_like(x)
    for at in range(0, 2 * count, 2):
        out[:, at : at + 2] = modulate(x[:, at : at + 2], weight[0], weight[1])
    return out


def updates(x, weight, count):
    y = heads(x @ weight)
    for at in range(0, 2 * count, 2):
        y[:, at : at + 2] = norm_rope(y[:, at : at + 2], *weight[:2, :HEAD])
    return attend(y, y, y)


def chain_of_cats(x, weight, count):
    out = heads(x[:, :1])
    for at in range(0, 2 * count, 2):
        out = torch.cat([out, norm_rope(heads(x[:, at : at + 2]), *weight[:2, :HEAD])], 1)
    return attend(out, out, out)


def splits(x, weight, count):
    parts = (x @ weight).split(2, 1)
    return torch.cat([modulate(part, weight[0], weight[1]) for part in parts], 1)


def chain_of_splits(x, weight, count):
    rest, out = x @ weight, []
    for _ in range(count - 1):
        first, rest = rest.split([2, rest.shape[1] - 2], 1)
        out.append(norm_rope(heads(first), *weight[:2, :HEAD]) @ weight[:HEAD])
    return out


def run_passes(function, count, around):
    def backend(module, inputs):
        hooks = {name: around()(each) for name, each in fx_fusion.options().items()}
        dry_run.run_passes_only(module, inputs, hooks)
        return module

    torch._dynamo.reset()
    with everywhere(), torch.no_grad():
        compiled = torch.compile(function, backend=backend, dynamic=False, fullgraph=True)
        compiled(torch.randn(BATCH, 2 * count, WIDTH), torch.randn(WIDTH, WIDTH), count)


def calls_in_our_passes(function, count):
    calls = 0

    def note(*_):
        nonlocal calls
        calls += 1

    @contextlib.contextmanager
    def counting():
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)

    run_passes(function, count, counting)
    return calls


each_function = pytest.mark.parametrize(
    "function", [writes, updates, chain_of_cats, splits, chain_of_splits]
)


@pytest.mark.slow
@each_function
def test_four_times_the_graph_takes_at_most_five_times_the_work(function):
    _, small, large = (calls_in_our_passes(function, count) for count in (2, 24, 96))
    assert large < 5 * small


@each_function
def test_no_failed_proof_is_left_in_a_cycle(function):
    """Such garbage brings on full collections, whose time follows the whole process's heap."""
    left = []

    @contextlib.contextmanager
    def uncollected():
        gc.collect()
        gc.disable()
        try:
            yield
            left.append(sum(issubclass(type(each), Unproved) for each in gc.get_objects()))
        finally:
            gc.enable()

    run_passes(function, 3, uncollected)
    assert set(left) == {0}


@pytest.mark.slow
def test_a_long_chain_of_views_overflows_no_stack():
    def model(x, weight):
        y = modulate(x, weight[0], weight[1])
        for _ in range(sys.getrecursionlimit() // 3):
            y = y.transpose(0, 1)[:, :, None].squeeze(2)
        return y @ weight

    x, weight = torch.randn(BATCH, 3, WIDTH), torch.randn(WIDTH, WIDTH)
    assert [row.fused for row in fx_fusion.explain(model, x, weight).sites] == [True]
