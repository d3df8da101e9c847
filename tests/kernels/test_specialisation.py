"""What a kernel is specialised on."""

from functools import partial

import cases_adaln
import cases_backward
import cases_norm_rope
import cases_sinks
import eager_quantisers
import pytest
import torch
from launches import launches_of
from workspace import Workspace

from fx_fusion._fusions.activation.form import Columns
from fx_fusion._fusions.adaln.form import AdaLN


def dequantised(space, tokens):
    x, source = cases_sinks.accumulator(cases_sinks.maker(space), 2, tokens + 1, 256)
    cases_sinks.run_activation(space, [Columns(x, source=source)], eager_quantisers.fp8(group=128))


def joined_and_quantised(space, tokens):
    pieces = tuple(cases_sinks.modulated(cases_sinks.maker(space), n, 64) for n in (tokens, 2))
    cases_sinks.run_adaln(space, AdaLN(pieces, (torch.bfloat16,)), eager_quantisers.fp8())


CALLS = {
    "dequantised": dequantised,
    "joined_and_quantised": joined_and_quantised,
    "one_stream": lambda space, n: cases_norm_rope.run(space, tokens=(n,), heads=(4, 2)),
    "two_streams": lambda space, n: cases_norm_rope.run(space, tokens=(n, 2 * n), table="BS"),
    "heads_first": lambda space, n: cases_norm_rope.run(space, tokens=(n,), layout="bhsd"),
    "per_batch": lambda space, n: cases_adaln.run(space, rows=(2, n), given=cases_adaln.GATED),
    # With one token, a value for each token is a value for each batch, which has its own kernel.
    "per_token": lambda space, n: cases_adaln.run(space, rows=(2, n + 1), per=(2, n + 1)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_token_count_does_not_change_the_source(call):
    counts = (1, 2, 3, 64, 77, 301)
    launches = launches_of(lambda: [call(Workspace("cpu", checking=False), n) for n in counts])
    assert len(launches) == len(counts)
    assert len({launch.source for launch in launches}) == 1


def test_the_length_of_a_run_does_not_change_the_source():
    def backward(tokens):
        build = partial(cases_backward.gated, width=3072, tokens=tokens)
        return launches_of(lambda: cases_backward.run(build, Workspace("cpu", checking=False)))[1]

    few, many = backward(8), backward(700)
    assert many.blocks < 2 * 700 / 4  # so its runs are longer than the shortest
    assert few.source == many.source


@pytest.mark.parametrize("width", [128, 256, 512, 768])
def test_short_rows_share_a_block_of_a_few_kilobytes(width):
    (launch,) = launches_of(
        lambda: cases_adaln.run(Workspace("cpu", checking=False), rows=(2, 48), width=width)
    )
    assert 2 * 48 * width * torch.bfloat16.itemsize / launch.blocks >= 3072
