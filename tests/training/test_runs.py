"""The runs of tokens fill a GPU, and leave no few blocks for a wave of their own."""

import pytest
import torch

from fx_fusion._forms import BranchBackward, HeadsBackward, RowsBackward
from fx_fusion._library.backward import adaln, runs
from fx_fusion._library.backward.family import LONGEST_RUN
from fx_fusion._library.backward.norm_rope import NormRopeBackwardFamily


def length_for(batch, tokens, heads=24):
    pieces = [HeadsBackward(torch.empty(batch, n, heads, 128, device="meta"), None) for n in tokens]
    return runs.length_for(NormRopeBackwardFamily(), pieces)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("tokens", "slots"),
    [((4096,), 256), ((4097,), 256), ((77, 77, 2000, 2000), 256), ((27280,), 512)],
)
def test_the_runs_nearly_fill_their_waves(batch, tokens, slots):
    length = length_for(batch, tokens)
    assert 0.85 * slots < sum(batch * -(-count // length) for count in tokens) <= slots


def test_32_heads_get_four_runs_in_an_sm():
    assert 0.95 * 512 < 2 * -(-24576 // length_for(1, (24576, 24576), heads=32)) <= 512


@pytest.mark.parametrize(
    ("width", "branch", "slots"),
    [(3072, None, 384), (3072, BranchBackward(None), 256), (1536, None, 768)],
)
def test_a_site_that_needs_more_registers_gets_fewer_runs(width, branch, slots):
    x = torch.empty(1, 32760, width, device="meta")
    length = runs.length_for(adaln.FAMILY, [RowsBackward((), None, passed=x, branch=branch)])
    assert 0.95 * slots < -(-32760 // length) <= slots


@pytest.mark.parametrize(
    ("batch", "tokens", "length"), [(1, 0, 4), (1, 1, 4), (5000, 9, 9), (1, 10**7, LONGEST_RUN)]
)
def test_the_extremes(batch, tokens, length):
    assert length_for(batch, (tokens,)) == length
