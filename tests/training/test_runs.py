"""The runs of tokens fill a GPU, and leave no few blocks for a wave of their own."""

import pytest
import torch

from fx_fusion._forms import HeadsBackward
from fx_fusion._library.backward import runs
from fx_fusion._library.backward.family import LONGEST_RUN


def length_for(batch, tokens, heads=24):
    pieces = [HeadsBackward(torch.empty(batch, n, heads, 128, device="meta"), None) for n in tokens]
    return runs.length_for(pieces, -3)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("tokens", "slots"),
    [((4096,), 256), ((4097,), 256), ((77, 77, 2000, 2000), 256), ((27280,), 512)],
)
def test_the_runs_nearly_fill_their_waves(batch, tokens, slots):
    length = length_for(batch, tokens)
    assert 0.85 * slots < sum(batch * -(-count // length) for count in tokens) <= slots


@pytest.mark.parametrize(
    ("batch", "tokens", "length"), [(1, 0, 4), (1, 1, 4), (5000, 9, 9), (1, 10**7, LONGEST_RUN)]
)
def test_the_extremes(batch, tokens, length):
    assert length_for(batch, (tokens,)) == length
