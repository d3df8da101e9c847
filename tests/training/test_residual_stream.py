"""A 16-bit residual stream and its gradient are rounded about as seldom as under Inductor."""

from functools import partial

import pytest
import torch
from blocks import BATCH, TOKENS, WIDTH, modulate
from harness import everywhere, relative_error
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from trained import Graphs, check, step

from fx_fusion import ops

GATES = {
    "plain": lambda gate, other: gate,
    "sum": lambda gate, other: 1 + gate + other,
    "tanh": lambda gate, other: gate.tanh(),
    "chosen": lambda gate, other: torch.where(torch.arange(TOKENS)[:, None] < 2, gate, other),
}


def stream(x, scale, shift, gate, weight, sites=2, gate_of=GATES["plain"]):
    for _ in range(sites):
        x = x + gate_of(gate, shift) * (modulate(x, scale, shift) @ weight)
    return x


def arguments(dtype=torch.bfloat16, tokens=TOKENS, width=WIDTH, learns_gate=False):
    x = torch.randn(BATCH, tokens, width)
    scale, shift, gate = torch.randn(3, BATCH, 1, width) / 4
    weight = torch.randn(width, width) / width**0.5
    given = x, scale, shift, gate, weight
    return [each.to(dtype).requires_grad_(each is not gate or learns_gate) for each in given]


def in_float64(args):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in args]


def assert_no_worse_than_eager(function, compiled, args):
    got, eager, exact = step(compiled, args), step(function, args), step(function, in_float64(args))
    for ours, eagers, want in zip(got, eager, exact, strict=True):
        assert relative_error(ours, want) <= 1.1 * relative_error(eagers, want)


def check_in_16_bits(function, args):
    graphs = Graphs()
    assert_no_worse_than_eager(function, torch.compile(function, backend=graphs), args)
    return graphs


@pytest.mark.parametrize("gate", GATES)
def test_the_last_reader_of_a_sum_adds_its_parts_again(gate):
    function = partial(stream, gate_of=GATES[gate])
    graphs = check_in_16_bits(function, arguments(learns_gate=True))
    assert [form.residual_dtype for form in graphs.forms("adaln")] == [None, None]


def test_a_sum_that_the_backward_reads_is_still_stored():
    graphs = check_in_16_bits(stream, arguments())
    assert [form.residual_dtype for form in graphs.forms("adaln")] == [None, torch.bfloat16]


def test_the_next_site_goes_on_from_the_parts_of_a_sum():
    graphs = check_in_16_bits(partial(stream, sites=3), arguments())
    gated = [form.pieces[0].residual for form in graphs.forms("adaln")[1:]]
    assert [len(each.earlier) for each in gated] == [0, 1]


def test_a_float32_sum_is_read_as_stored():
    graphs = check(partial(stream, sites=3), *arguments(torch.float32))
    assert not any(form.pieces[0].residual.earlier for form in graphs.forms("adaln")[1:])


def test_the_streams_gradient_is_added_in_the_first_sites_kernel():
    graphs = check(stream, *arguments(torch.float32))
    assert all(form.pieces[0].passed for form in graphs.forms("adaln_backward"))


def test_each_site_of_a_chain_adds_the_streams_gradient():
    def chain(x, scale, shift, gate, weight):
        for _ in range(4):
            x = x + ops.adaln(x, scale, shift) @ weight
        return x

    graphs = check(chain, *arguments(torch.float32))
    assert [bool(form.pieces[0].passed) for form in graphs.forms("adaln_backward")] == [True] * 4


def test_a_gradient_between_kernels_is_rounded_at_every_other_site():
    graphs = check_in_16_bits(partial(stream, sites=5), arguments())
    dtypes = [form.pieces[0].total_gradient.dtype for form in graphs.forms("adaln_backward")]
    assert dtypes == [torch.bfloat16, torch.float32] * 2 + [torch.bfloat16]


def test_a_stream_that_is_summed_in_float32_starts_its_gradient_unrounded():
    def function(x, scale, shift, gate, weight):
        wide = torch.promote_types(x.dtype, torch.float32)
        for _ in range(2):
            x = (x.to(wide) + gate * (modulate(x, scale, shift) @ weight).to(wide)).type_as(x)
        return modulate(x.to(wide), scale, shift).type_as(x).sin()

    graphs = check_in_16_bits(function, arguments())
    first, second, _ = (form.pieces[0] for form in graphs.forms("adaln_backward"))
    assert first.total_gradient.dtype == second.passed.meta["val"].dtype == torch.float32


def checkpointed(x, *others):
    for _ in range(2):
        x = checkpoint(partial(stream, sites=3), x, *others, use_reentrant=False)
    return x


def sum_is_returned_too(x, scale, shift, gate, weight):
    total = stream(x, scale, shift, gate, weight, sites=1)
    return total, stream(total, scale, shift, gate, weight, sites=1)


def sum_is_read_in_part(x, scale, shift, gate, weight):
    total = stream(x, scale, shift, gate, weight, sites=1)
    return total[:, 2:] + (modulate(total, scale, shift) @ weight)[:, :-2]


def sum_is_read_by_its_strides(x, scale, shift, gate, weight):
    total = stream(x, scale, shift, gate, weight, sites=1)
    return total.as_strided((5, WIDTH), (7, 1), 3).sin(), modulate(total, scale, shift) @ weight


def stream_is_transposed(x, *others):
    return stream(x.transpose(0, 1).contiguous().transpose(0, 1), *others, sites=3)


def stream_is_broadcast(x, *others):
    return stream(x[:1], *others, sites=3)


@pytest.mark.parametrize("learns_gate", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        checkpointed,
        sum_is_returned_too,
        sum_is_read_in_part,
        sum_is_read_by_its_strides,
        stream_is_transposed,
        stream_is_broadcast,
    ],
)
def test_other_readers_and_layouts(function, learns_gate):
    check_in_16_bits(function, arguments(learns_gate=learns_gate))


def test_token_counts_may_change():
    graphs, function = Graphs(), partial(stream, sites=4)
    compiled = torch.compile(function, backend=graphs, dynamic=True)
    for tokens in (5, 11):
        assert_no_worse_than_eager(function, compiled, arguments(tokens=tokens, learns_gate=True))
    assert graphs.count == 1 and len(graphs.kernels) == 4 + 1  # the last gate has no norm


@pytest.mark.slow
@pytest.mark.parametrize("learns_gate", [False, True])
def test_a_deep_stream_is_as_accurate_as_under_inductor(learns_gate):
    """Blocks of two sites, each compiled on its own."""

    def deep(block, x, *others):
        for _ in range(12):
            x = block(x, *others)
        return x

    args = arguments(tokens=64, width=256, learns_gate=learns_gate)
    exact = step(partial(deep, stream), in_float64(args))
    with everywhere():
        compiled = torch.compile(stream, backend="fx_fusion"), torch.compile(stream)
        ours, stock = (step(partial(deep, block), args) for block in compiled)
    for got, theirs, want in zip(*map(tree_leaves, (ours, stock, exact)), strict=True):
        assert relative_error(got, want) <= 1.1 * relative_error(theirs, want)
