"""A residual sum is stored only where Inductor would round it too, or where that saves bytes."""

import pytest
import torch
import torch.nn.functional as F
from rewritten import checked

from fx_fusion._forms import codec

BATCH, TOKENS, WIDTH = 2, 5, 32


def blocks(count, between=lambda x: x):
    def function(x, gate, scale, weight):
        for _ in range(count):
            branch = (F.layer_norm(x, (WIDTH,)) * (1 + scale)) @ weight
            x = between(x) + gate * branch
        return x

    return function


def arguments(dtype=torch.bfloat16, gates=1):
    shapes = (BATCH, TOKENS, WIDTH), (BATCH, gates, WIDTH), (BATCH, 1, WIDTH), (WIDTH, WIDTH)
    return [(torch.randn(shape) / 4).to(dtype) for shape in shapes]


def sums(result):
    """For each launch with a residual: whether it stores it, and the branches that it adds."""
    calls = result.after.find_nodes(op="call_function", target=torch.ops.fx_fusion.adaln.default)
    forms = [codec.decode(call.args[2])[1] for call in calls]
    residuals = [(form.residual_dtype, form.pieces[0].residual) for form in forms]
    return [(bool(dtype), 1 + len(each.earlier)) for dtype, each in residuals if each]


@pytest.mark.parametrize("dynamic", [False, True])
def test_on_a_tie_every_second_sum_is_stored(dynamic):
    result = checked(blocks(6), *arguments(), dynamic=dynamic)
    assert sums(result) == [(False, 1), (True, 2)] * 2 + [(False, 1)]
    assert result.leftovers == ["mul", "add"] * 2  # the last two sums, in one kernel of Inductor's


def test_float32_has_no_rounding_to_save():
    assert sums(checked(blocks(4), *arguments(torch.float32))) == [(True, 1)] * 3


def test_a_gate_for_each_token_is_read_again_as_inductor_does():
    assert sums(checked(blocks(3), *arguments(gates=TOKENS))) == [(False, 1), (True, 2)]


def test_a_sum_that_the_next_site_cannot_add_again_is_stored():
    def function(x, gate, scale, weight):
        x = blocks(1)(x, gate, scale, weight)
        branch = (F.layer_norm(x, (WIDTH,)) * (1 + scale)) @ weight
        return F.layer_norm(branch + gate * x, (WIDTH,)) * (1 + scale)

    result = checked(function, *arguments())
    assert sums(result) == [(True, 1), (False, 1)]
    assert result.leftovers == []


def test_a_narrower_rounding_of_the_earlier_sum_is_kept():
    function = blocks(3, between=lambda x: x.to(torch.float8_e4m3fn).to(x.dtype))
    result = checked(function, *arguments())
    assert all(branches == 1 for _, branches in sums(result))
    assert "convert_element_type" in result.leftovers


def test_two_streams_in_one_launch_leave_both_sums_unstored():
    def function(x, gate, scale, weight):
        streams = [each + gate * (each @ weight) for each in (x, x[:, :3].sin())]
        joined = torch.cat([F.layer_norm(each, (WIDTH,)) * (1 + scale) for each in streams], 1)
        branches = (joined @ weight).split([TOKENS, 3], 1)
        return [each + gate * branch for each, branch in zip(streams, branches, strict=True)]

    assert sums(checked(function, *arguments())) == [(False, 1)]


@pytest.mark.parametrize(("bias", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_the_bias_of_a_patch_embedding_is_not_rounded_in(bias, dtype):
    def function(x, gate, scale, weight):
        x = F.conv1d(x.mT, weight[..., None], gate[0, 0] if bias else None).mT.contiguous()
        return F.layer_norm(x, (WIDTH,)) * (1 + scale)

    graph = checked(function, *arguments()).after
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.fx_fusion.adaln.default)
    assert [each.meta["val"].dtype for each in call.args[0]] == [dtype]


def test_a_transposed_input_is_added_by_the_copy_that_it_needs_anyway():
    x, *others = arguments()
    result = checked(blocks(2), x.mT.contiguous().mT, *others)
    assert sums(result) == []
    calls = result.after.find_nodes(op="call_function", target=torch.ops.fx_fusion.adaln.default)
    assert len(calls) == 2
