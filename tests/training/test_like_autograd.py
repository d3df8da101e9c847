"""Autograd sees what it sees in eager mode: storage, history, dtypes and saved tensors."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from blocks import (
    BATCH,
    HEAD,
    TOKENS,
    WIDTH,
    assert_close,
    heads,
    modulate,
    norm_rope,
    rms_norm,
    tables,
)
from harness import DEVICES, everywhere, ops_called, relative_error
from trained import Graphs, check, step

import fx_fusion
from fx_fusion import ops

STREAM, ROW = (BATCH, TOKENS, WIDTH), (BATCH, 1, WIDTH)


@pytest.fixture(autouse=True)
def _fused():
    with everywhere():
        yield


def learned(*shapes, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def gated(x, y, gate, scale):
    total = x + gate * y
    return total, modulate(total, scale, 0)


def reasons(function, *args):
    rows = fx_fusion.explain(function, *args).sites
    return [row.reason for row in rows if row.reason and row.kind != "norm"]


def assert_accumulates_and_clips(function, plain, args):
    """Against sums that are made by hand, as eager's `.grad` can be shared too."""
    own, sums = copy.deepcopy(args), [torch.zeros_like(x) for x in args]
    for _ in range(2):
        incoming = [torch.randn_like(x) for x in plain(*args)]
        torch.autograd.backward(function(*own), incoming)
        torch._foreach_add_(sums, torch.autograd.grad(plain(*args), args, incoming))
    norm = torch.nn.utils.clip_grad_norm_(own, 1.0)
    assert_close([x.grad * norm for x in own], sums)


def summed(x, y, scale):
    total = x + y
    return total, modulate(total, scale, 0)


SHARED = {
    "two terms": (lambda x, a, b: [modulate(x, a + b, 0)], [STREAM, ROW, ROW]),
    "three terms, one computed": (
        lambda x, a, b, c: [modulate(x, a.sin() + b + c, 0)],
        [STREAM, ROW, ROW, ROW],
    ),
    "terms for each token": (lambda x, a, b: [modulate(x, x.cos(), a + b)], [STREAM] * 3),
    "a stream and its positions": (summed, [(1, TOKENS, WIDTH), (TOKENS, WIDTH), (WIDTH,)]),
    "two views": (
        lambda x, y, scale: summed(x.view(STREAM), y.view(STREAM), scale),
        [(BATCH * TOKENS, WIDTH), (BATCH * TOKENS * WIDTH,), ROW],
    ),
    "two tables": (
        lambda x, a, b: [modulate(x, *(a + b).chunk(2, 1))],
        [(1, TOKENS, WIDTH), (2, WIDTH), (1, 2, WIDTH)],
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SHARED)
def test_leaves_with_one_gradient_each_keep_their_own(name, device):
    """Through the generated code, which makes a tensor of its own for each view."""
    function, shapes = SHARED[name]
    args, compiled = learned(*shapes, device=device), torch.compile(function, backend="fx_fusion")
    assert reasons(function, *args) == []
    assert_accumulates_and_clips(compiled, function, args)


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_the_ops_give_each_leaf_its_own_gradient(backend):
    def fused(x, y, a, b, c):
        return ops.adaln(y, (a.sin(), b, c), residual=x)

    def plain(x, y, a, b, c):
        return summed(x, y, a.sin() + b + c)

    args = learned((TOKENS, WIDTH), (1, TOKENS, WIDTH), *[(1, 1, WIDTH)] * 3)
    run = torch.compile(fused, backend=backend) if backend else fused
    assert_accumulates_and_clips(run, plain, args)


def test_two_streams_get_the_very_same_gradient_with_no_copy():
    args = learned(STREAM, STREAM, ROW)
    first, second, _ = step(torch.compile(summed, backend="fx_fusion"), args)[1]
    assert first is second


@pytest.mark.parametrize("detached", ["operand", "result"])
def test_a_tensor_is_detached_in_place_before_the_result_is_read(detached):
    def model(x, scale, state, weight):
        state = state.tanh()
        out = modulate(x, scale, state)
        early = 2 * (out if detached == "result" else state)
        (out if detached == "result" else state).detach_()
        return early, out @ weight

    check(model, *learned(STREAM, ROW, ROW, (WIDTH, WIDTH)))


def test_a_copy_of_a_result_is_another_tensor():
    def model(x, scale):
        out = modulate(x, scale, 0)
        return out, out.to(torch.float32, copy=True), out.clone()

    results = torch.compile(model, backend="fx_fusion")(*learned(STREAM, ROW))
    assert len({each.data_ptr() for each in results}) == 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("site", [gated, lambda x, y, gate, scale: [modulate(x, scale, gate)]])
def test_two_equal_sites_give_two_tensors(site, device):
    def model(*args):
        return *site(*args), *site(*args)

    args = learned(STREAM, STREAM, ROW, ROW, device=device)
    got, want = (step(each, args) for each in (torch.compile(model, backend="fx_fusion"), model))
    assert len({x.data_ptr() for x in got[0]}) == len(got[0])
    assert_close(got, want)


def test_one_parameter_is_a_gate_and_an_eps():
    def model(x, y, scale, number):
        total = x.sin() + number * y
        return total, total * torch.rsqrt(total.square().mean(-1, True) + number) * (1 + scale)

    number = torch.tensor(0.5, requires_grad=True)
    assert check(model, *learned(STREAM, STREAM, ROW), number).forward == ["adaln"]


@pytest.mark.parametrize("device", DEVICES)
def test_autocasts_gradients_are_summed_in_float32_and_its_casts_take_no_pass(device):
    def model(x, y, scale):
        with torch.autocast(device, torch.float16):
            out = modulate(x + y, scale, scale)
            return [F.linear(out, each) for each in weights]

    weights = [torch.eye(WIDTH, device=device) for _ in range(3)]
    args, graphs = learned(STREAM, STREAM, ROW, device=device), Graphs()
    incoming = torch.ones(STREAM, dtype=torch.float16, device=device)
    incoming[0, 0, 0] = 30000
    got, want = (
        torch.autograd.grad(each(*args), args, [incoming] * 3)
        for each in (torch.compile(model, backend=graphs), model)
    )
    assert relative_error(got, want) < 1e-3
    assert [form.dtypes for form in graphs.forms("adaln")] == [(torch.float16,)]


def test_a_float16_operand_whose_gradients_meet_in_float32():
    def model(x, scale):
        wide = x.float()
        return modulate(wide, scale, 0), wide * 3

    x, scale = learned(STREAM, ROW)
    (reason,) = reasons(model, x.detach().half().requires_grad_(), scale)
    assert "float16 could overflow" in reason


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("written", ["input", "result"])
def test_the_caller_may_write_what_eager_does_not_save(written, device):
    def model(x, y, gate, scale):
        base = x if written == "input" else x * 2
        return base, *gated(base, y, gate, scale)

    def gradients(run):
        stream = x * 3
        base, total, out = run(stream, *rest)
        (stream if written == "input" else base).add_(out)
        return torch.autograd.grad((base * total).sum(), (x, *rest))

    x, *rest = learned(STREAM, STREAM, ROW, ROW, device=device)
    assert_close(gradients(torch.compile(model, backend="fx_fusion")), gradients(model))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spelling", ["whole", "chunk", "sum"])
def test_the_caller_may_write_a_scale_that_eager_does_not_save(spelling, device):
    def model(x, given, table):
        scale = {"whole": given, "chunk": given.chunk(6, 1)[-1], "sum": table + given}[spelling]
        return modulate(x, scale, 0)

    def gradients(run):
        given = scale * 2
        out = run(x, given, torch.nn.Parameter(table))
        given.zero_()
        return torch.autograd.grad(out.square().sum(), (x, scale))

    rows = (BATCH, 6 if spelling == "chunk" else 1, WIDTH)
    x, scale, table = learned(STREAM, rows, ROW, device=device)
    assert_close(gradients(torch.compile(model, backend="fx_fusion")), gradients(model))


COPIES_OF_A_TABLE = {
    "cast": lambda table: table.bfloat16(),
    "repeat": lambda table: table[..., : HEAD // 2].repeat(1, 1, 2),
    "cat": lambda table: torch.cat([table[..., : HEAD // 2]] * 2, -1),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", COPIES_OF_A_TABLE)
def test_a_table_that_the_model_copies_may_be_an_inference_tensor(name, device):
    def model(x):
        return norm_rope(heads(x), *map(COPIES_OF_A_TABLE[name], cached))

    with torch.inference_mode():
        cached = tables(device)
    args = [torch.randn(STREAM, device=device, dtype=torch.bfloat16, requires_grad=True)]
    compiled = torch.compile(model, backend="fx_fusion")
    assert relative_error(step(compiled, args), step(model, args)) < 1e-2
    assert "norm_rope_backward" in ops_called(step, compiled, args)


@pytest.mark.parametrize("device", DEVICES)
def test_a_write_to_an_input_that_is_saved_as_a_view_is_an_error(device):
    x, weight = learned(STREAM, (HEAD,), device=device)
    given, (cos, sin) = x * 2, tables(device)
    out = torch.compile(lambda q: norm_rope(heads(q), cos, sin, weight), backend="fx_fusion")(given)
    given.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_base_that_a_norm_has_saved_is_read_in_place_of_the_sum():
    def model(x, weight, gate, scale):
        return gated(x, modulate(x, scale, 0) @ weight, gate, scale)

    graphs = check(model, *learned(STREAM, (WIDTH, WIDTH), ROW, ROW))
    pieces = [piece for form in graphs.forms("adaln_backward") for piece in form.pieces]
    assert [each.adds_branch for each in pieces] == [True, False]


def test_the_ops_save_neither_a_residual_nor_a_shift():
    x, y, gate, scale, shift = args = learned(STREAM, STREAM, ROW, ROW, ROW)
    want = torch.autograd.grad(modulate(x + gate * y, scale, shift).square().sum(), args)
    base, moved = x * 1, shift * 1
    _, out = ops.adaln(y, scale, moved, residual=base, gate=gate)
    base.zero_(), moved.zero_()
    assert_close(torch.autograd.grad(out.square().sum(), args), want)


@pytest.mark.parametrize("spelling", ["tanh", "times one", "ops"])
def test_the_backward_does_not_overwrite_a_weight_that_it_saved_as_a_view(spelling):
    def model(x, gate):
        if spelling == "ops":
            return ops.adaln(x, residual=x.sin(), gate=gate.view(-1), sandwich=True)[1]
        if spelling == "tanh":
            return modulate(x, x[:, :1], gate.tanh())
        return modulate(x, gate.view(-1) * 1, 0)

    _, gate = args = learned(STREAM, (1, 1, WIDTH))
    before, backend = gate.clone(), "inductor" if spelling == "ops" else "fx_fusion"
    assert_close(step(torch.compile(model, backend=backend), args), step(model, args))
    assert gate.equal(before)


def offloading(device):
    on_the_host = partial(torch.autograd.graph.saved_tensors_hooks, torch.clone, lambda x: x)
    return torch.autograd.graph.save_on_cpu() if device == "cuda" else on_the_host()


@pytest.mark.parametrize("device", DEVICES)
def test_views_with_gaps_survive_a_hook_on_saved_tensors(device):
    def model(x, condition, modulation, packed):
        scale, shift = F.linear(condition, modulation)[:, None].chunk(2, -1)
        q, k = F.linear(modulate(x, scale, shift), packed).chunk(2, -1)
        return norm_rope(heads(q), cos, sin), rms_norm(k) * (1 + scale)

    cos, sin = tables(device)
    args = learned(STREAM, (BATCH, WIDTH), *[(2 * WIDTH, WIDTH)] * 2, device=device)
    with offloading(device):
        got = step(torch.compile(model, backend="fx_fusion"), args)
    assert relative_error(got, step(model, args)) < 1e-4


@pytest.mark.filterwarnings("error:fx_fusion failed")
def test_a_broadcast_part_of_an_unbind_survives_a_hook_on_saved_tensors():
    def model(x, scale):
        first, second = x.sin().unflatten(-1, (2, -1)).unbind(-2)
        return first, modulate(second.expand(2, -1, -1, -1), scale, 0)

    args = learned(STREAM, (2, BATCH, 1, WIDTH // 2))
    with offloading("cpu"):
        got = step(torch.compile(model, backend="fx_fusion"), args)
    assert_close(got, step(model, args))
