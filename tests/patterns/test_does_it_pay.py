"""A site that is slower than Inductor's own fusion is recognised, and left alone."""

import pytest
import torch
import torch.nn.functional as F
from rewritten import checked

from benchmarks import spellings as sp
from benchmarks.site_inputs import Site


def run(function, like):
    return checked(function, *Site(like, 1, 6, 2).inputs("cpu"))


@pytest.mark.parametrize("function", [sp.norm_fed, sp.rope_fed, sp.adaln_fed])
def test_light_work_stays_with_the_elementwise_op_before_it(function):
    result = run(function, function)
    assert result.rows and not result.launches
    assert all("before it" in row.reason for row in result.rows)


@pytest.mark.parametrize("then", [F.relu, lambda x: torch.cat([x.new_ones(x.shape), x], -1)])
def test_light_work_stays_with_the_elementwise_op_after_it(then):
    result = run(lambda *inputs: [then(each) for each in sp.rope(*inputs)], sp.rope)
    assert result.rows and not result.launches
    assert all("after it" in row.reason for row in result.rows)


def test_an_input_that_is_stored_anyway_is_no_reason():
    def function(q, k, wq, wk):
        q, k = F.relu(q), F.relu(k)
        return *sp.norm(q, k, wq, wk), torch.stack([q, k])

    assert run(function, sp.norm).fused == {"norm_only": 2}


def test_norm_and_rope_together_always_pay():
    result = run(lambda q, k, *rest: sp.flux(F.relu(q), F.relu(k), *rest), sp.flux)
    assert result.fused == {"norm_rope": 2}


@pytest.mark.parametrize(
    ("tokens", "head_size", "pays"),
    [(1024, 32, False), (1024, 72, False), (1024, 64, True), (1024, 80, True), (6, 72, True)],
)
def test_rope_alone_pays_unless_it_has_many_awkward_halves(tokens, head_size, pays):
    result = checked(sp.rope_halves, *Site(sp.rope_halves, 1, tokens, 8, head_size).inputs("cpu"))
    assert [row.fused for row in result.rows] == [pays] * 2
