"""The runs of tokens fill a GPU, and leave no few blocks for a wave of their own."""

from dataclasses import replace

import pytest
import torch
from blocks import BATCH, WIDTH, modulate
from trained import Graphs, check, check_token_counts, step

from fx_fusion._forms import (
    Gradient,
    HeadsBackward,
    Norm,
    NormBackward,
    NormRopeBackward,
    codec,
    tensors_of,
)
from fx_fusion._library.backward import runs
from fx_fusion._library.backward.family import LONGEST_RUN
from fx_fusion._library.family import OPS

OP = OPS["norm_rope_backward"]


def norms(batch, streams, device="meta"):
    """`streams` has the tokens and heads of each piece."""
    xs = [torch.empty(batch, *each, 128, dtype=torch.bfloat16, device=device) for each in streams]
    norm = NormBackward(Norm("rms", 1e-6))
    pieces = (HeadsBackward(x, Gradient(None, sums=at), x, norm) for at, x in enumerate(xs))
    return NormRopeBackward(tuple(pieces))


def columns_at_once(batch, streams):
    length = runs.fitted_length(OP, norms(batch, streams))
    return sum(batch * -(-tokens // length) * heads * 128 for tokens, heads in streams) / 128


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "streams",
    [
        [(8192, 24)],
        [(8193, 24)],
        [(77, 24), (77, 24), (4096, 24), (4096, 24)],
        [(24576, 32), (24576, 32)],
        [(16384, 32), (16384, 8)],
    ],
)
def test_the_runs_nearly_fill_one_wave(batch, streams):
    assert 0.85 * 12288 < columns_at_once(batch, streams) <= 12288


def test_short_runs_fill_half_of_it():
    assert 0.85 * 6144 < columns_at_once(1, [(2048, 24)]) <= 6144


@pytest.mark.parametrize(
    ("batch", "tokens", "length"), [(1, 0, 4), (1, 1, 4), (5000, 19, 10), (1, 10**7, LONGEST_RUN)]
)
def test_the_extremes(batch, tokens, length):
    assert runs.fitted_length(OP, norms(batch, [(tokens, 24)])) == length


@pytest.mark.gpu
@pytest.mark.parametrize("room", [None, 2])
def test_the_runs_fit_the_registers_of_a_gpu(monkeypatch, room):
    from fx_fusion._runtime import driver

    if room:
        monkeypatch.setattr(driver, "blocks_in_an_sm", lambda *_: room)
    form = norms(1, [(30000, 32)], "cuda")
    form = replace(form, run=runs.fitted_length(OP, form))
    launch = OP.plan(*codec.arguments(form))[0].launch()
    in_an_sm = min(driver.blocks_in_an_sm(launch, 0), 768 // launch.threads)
    slots = torch.cuda.get_device_properties(0).multi_processor_count * in_an_sm
    assert 0.9 * slots < launch.blocks <= slots


def arguments(tokens, dtype=torch.float32):
    sizes = (tokens, 1, 1)
    return [torch.randn(BATCH, n, WIDTH, dtype=dtype, requires_grad=True) for n in sizes]


def lengths(graphs):
    return [form.run for form in graphs.forms("adaln_backward")]


def test_a_graph_gets_fitted_runs():
    graphs = check(modulate, *arguments(37))
    assert lengths(graphs) == [4]
    rows = [x.meta["val"].shape for x in tensors_of(tuple(graphs.forms("sum_runs")))]
    assert rows == [(BATCH, 10, WIDTH)] * 2


def test_a_symbolic_size_keeps_the_usual_length():
    graphs = check_token_counts(modulate, arguments)
    assert (graphs.count, lengths(graphs)) == (1, [runs.USUAL_LENGTH])


@pytest.mark.parametrize(
    ("scale_of", "dtypes"),
    [(lambda x: x, [torch.bfloat16] * 2), (torch.sin, [torch.float32, torch.bfloat16])],
    ids=["returned", "read again"],
)
def test_only_a_total_that_is_returned_is_rounded_at_once(scale_of, dtypes):
    def model(x, scale, shift):
        return modulate(x, scale_of(scale), shift)

    graphs, args = Graphs(), arguments(37, torch.bfloat16)
    _, got = step(torch.compile(model, backend=graphs), args)
    _, want = step(model, [x.double() for x in args])
    assert [x.dtype for form in graphs.forms("sum_runs") for x in form.pieces] == dtypes
    assert all(x.dtype == torch.bfloat16 for x in got)
    assert all((x - y).norm() < 0.01 * y.norm() for x, y in zip(got, want, strict=True))
