"""A fused result has eager's strides, unless every reader is known not to care."""

import pytest
import torch
import torch.nn.functional as F
from blocks import (
    BATCH,
    HEAD,
    HEADS,
    TOKENS,
    WIDTH,
    assert_close,
    check,
    norm_rope,
    rms_norm,
    rope,
    tables,
)
from harness import DEVICES, everywhere
from torch._higher_order_ops import scan

import fx_fusion


@torch.library.custom_op("strides::add_ten_", mutates_args=["x"])
def add_ten_(x: torch.Tensor) -> None:
    x.add_(10)


def in_memory_order(name, *tags):
    """An op whose values follow the order in which its input lies."""

    @torch.library.custom_op(f"strides::{name}", mutates_args=[], tags=tags)
    def op(x: torch.Tensor) -> torch.Tensor:
        return x.as_strided((x.numel(),), (1,)).clone()

    op.register_fake(lambda x: x.new_empty(x.numel()))
    return op


by_stride_order = in_memory_order("by_stride_order", torch.Tag.needs_fixed_stride_order)
flash_attention = in_memory_order("flash_attention", torch.Tag.needs_fixed_stride_order)


def adaln(x, scale, shift):
    return rms_norm(x) * (1 + scale) + shift


def written_through_a_view(y):
    add_ten_(y[:, 1])
    return y * 2


def in_a_branch(y):
    return torch.cond(y.sum() > 0, by_stride_order, lambda y: -by_stride_order(y), (y,))


READERS = {
    "a custom op writes a view": written_through_a_view,
    "a layout tag, behind arithmetic": lambda y: by_stride_order(y.sin() + 1),
    "as_strided": lambda y: y.as_strided((5, 7), (11, 3), 2) + 1,
    "a subgraph": in_a_branch,
    "results that overlap": lambda y: (y[:, 1:], y[:, :-1]),
}


def tokens_first(device):
    x = torch.randn(TOKENS, BATCH, WIDTH, device=device)
    return x, *torch.randn(2, BATCH, 1, WIDTH, device=device).unbind()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reader", READERS)
def test_a_site_is_fused_only_if_such_a_reader_gets_eagers_strides(device, reader):
    def model(x, scale, shift):
        x = x.transpose(0, 1)
        return [READERS[reader](adaln(each, scale, shift)) for each in (x, x.cos().contiguous())]

    assert [op.rstrip("_") for op in check(model, *tokens_first(device)).ops] == ["adaln"]
    first, second = fx_fusion.explain(model, *tokens_first(device)).sites
    assert "other strides" in first.reason and second.fused


@pytest.mark.parametrize("device", DEVICES)
def test_what_a_matmul_makes_of_it_may_have_any_reader(device):
    def model(x, scale, shift):
        return by_stride_order(adaln(x.transpose(0, 1), scale, shift).sin() @ x[0].T)

    # A padded matmul's result has gaps, which the op's tag allows and its code does not.
    compiled = check(model, *tokens_first(device), options={"shape_padding": False})
    assert compiled.ops == ["adaln"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_that_is_viewed_as_complex(device):
    def model(x, scale, shift):
        y = adaln(x.transpose(1, 2), scale, shift).transpose(1, 2)
        return torch.view_as_complex(y.unflatten(-1, (-1, 2))).abs()

    x = torch.randn(BATCH, WIDTH, TOKENS, device=device)
    assert check(model, x, *tokens_first(device)[1:]).ops == []


@pytest.mark.parametrize("device", DEVICES)
def test_an_op_is_not_trusted_for_its_name(device):
    def model(q, cos, sin):
        return flash_attention(norm_rope(q, cos, sin))

    q = torch.randn(BATCH, HEADS, TOKENS, HEAD, device=device)
    assert check(model, q, *torch.randn(2, TOKENS, HEAD, device=device)).ops == ["norm_rope"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_that_is_saved_for_the_backward(device):
    def model(x, cos, sin):
        x = x.transpose(0, 1)
        q = rope(x, cos, sin).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, x.transpose(1, 2))

    compiled = torch.compile(model, backend="fx_fusion")
    for tokens in (6, 9, 12):
        x = torch.randn(tokens, BATCH, 3, HEAD, device=device, requires_grad=True)
        tables = torch.randn(2, tokens, 1, HEAD, device=device)
        with everywhere():
            got, want = (
                torch.autograd.grad(run(x, *tables).sin().sum(), x) for run in (compiled, model)
            )
        assert_close(got, want)


def twice(step, x):
    return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, step(y)), (x.new_zeros(()), x))


def scanned(step, x):
    return scan(lambda y, row: (step(y), row.sin()), x, x.new_zeros(2))


CONTROL_FLOW = {
    "in a branch": lambda site, x: torch.cond(x.sum() > 0, site, torch.sin, (x,)),
    "in place": lambda site, x: torch.cond(x.sum() > 0, lambda y: site(y.cos()), torch.sin, (x,)),
    "an operand": lambda site, x: torch.cond(
        x.sum() > 0, lambda y, x: y.sin(), lambda y, x: x.sin(), (site(x), x)
    ),
    "in a loop": lambda site, x: twice(site, x)[1],
    "a loop's start": lambda site, x: twice(lambda y: x + y.mean(), site(x).sin())[1],
    "in a scan": lambda site, x: scanned(site, x)[0],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("place", "dynamic"), [*((each, False) for each in CONTROL_FLOW), ("in a branch", True)]
)
def test_control_flow_gets_even_the_stride_of_a_batch_of_one(device, place, dynamic):
    def model(x, cos, sin):
        return CONTROL_FLOW[place](lambda y: norm_rope(y, cos, sin), x)

    x = torch.randn(HEADS, TOKENS, 1, HEAD, device=device).permute(2, 1, 0, 3)
    args = x, *(table[None].clone() for table in tables(device))
    for each in args:
        torch._dynamo.maybe_mark_dynamic(each, 1 if dynamic else [])
    assert [op.rstrip("_") for op in check(model, *args, fullgraph=True).ops] == ["norm_rope"]
