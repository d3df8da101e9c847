"""What else a training graph holds costs it no site, or else says so."""

import math

import pytest
import torch
from blocks import BATCH, HEAD, HEADS, TOKENS, WIDTH, assert_close, modulate, norm_rope, tables
from harness import DEVICES, everywhere, ops_called, relative_error
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from trained import Graphs, check, step

import fx_fusion
from fx_fusion._autograd import probing


def learned(tokens=TOKENS, device="cpu"):
    shapes = (BATCH, tokens, WIDTH), (BATCH, 1, WIDTH)
    return [torch.randn(each, device=device, requires_grad=True) for each in shapes]


def site(x, scale):
    return modulate(x, scale, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_nested_compile_region(device, is_checkpointed):
    def block(x, scale):
        total = x + scale * x.sin()
        return site(total, scale).cos() + total

    def model(x, scale, block=block):
        for _ in range(3):
            x = (
                checkpoint(block, x, scale, use_reentrant=False)
                if is_checkpointed
                else block(x, scale)
            )
        return x

    region, args = torch.compiler.nested_compile_region(block), learned(device=device)
    compiled = torch.compile(lambda *args: model(*args, region), backend="fx_fusion")
    with everywhere():
        assert relative_error(step(compiled, args), step(model, args)) < 1e-5
        assert ops_called(step, compiled, args).count("adaln_backward") == 3


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its backward keeps pinned symbols")
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_width_that_is_also_checked_at_run_time():
    def model(x, scale, mask):
        kept = x[mask].unflatten(-1, (-1, HEAD))  # whose size is checked once it is known
        return site(x, scale), torch.nn.functional.layer_norm(kept, (HEAD,))

    args = *learned(), torch.arange(BATCH) == 0
    compiled = torch.compile(model, backend="fx_fusion", dynamic=True, fullgraph=True)
    with everywhere():
        assert_close(step(compiled, args), step(model, args))


@pytest.mark.gpu
def test_flex_attention():
    def model(q, gain, attend=flex_attention):
        q = norm_rope(q, cos, sin, gain).transpose(1, 2)
        mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256)
        return attend(q, q, q, block_mask=mask)

    def causal(q, k, v, block_mask):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    cos, sin = tables("cuda", 256)
    shapes = (BATCH, 256, HEADS, HEAD), (HEAD,)
    args = [torch.randn(each, device="cuda", requires_grad=True) for each in shapes]
    compiled = torch.compile(model, backend="fx_fusion", fullgraph=True)
    got, want = step(compiled, args), step(lambda *args: model(*args, causal), args)
    assert relative_error(got, want) < 1e-3
    assert "norm_rope_backward" in ops_called(step, compiled, args)


def under_inference_mode(x):
    with torch.inference_mode():
        metric = x.sum()
    return metric.clone()


@pytest.mark.parametrize("beside", [under_inference_mode, torch.vmap(torch.sin)])
def test_a_mode_beside_a_site(beside):
    graphs = check(lambda x, scale: (beside(x), site(x, scale)), *learned())
    assert graphs.kernels == ["adaln_backward"]


def test_a_buffers_data_is_assigned():
    def model(x, scale, average):
        average.data = average.data * 0.9 + x.detach().mean((0, 1))
        return site(x, scale)

    check(model, *learned(), torch.ones(WIDTH))


@pytest.mark.parametrize(
    "side",
    [lambda n: int(n**0.5), lambda n: round(math.sqrt(n)), lambda n: math.ceil(n / 4 + 0.2)],
    ids=["power", "root", "fraction"],
)
def test_sizes_from_float_arithmetic(side):
    def model(x, scale):
        return site(x, scale)[:, : side(x.shape[1])].permute(0, 2, 1) * 2

    graphs = Graphs()
    compiled = torch.compile(model, backend=graphs)
    for args in map(learned, (9, 16, 25)):
        assert_close(step(compiled, args), step(model, args))
    assert graphs.kernels == ["adaln_backward"] * graphs.count


def test_tables_that_start_at_a_tensors_item():
    def model(q, cos, sin, start):
        at = start.item()
        torch._check(at >= 0)
        torch._check(at + TOKENS <= cos.shape[0])
        return norm_rope(q, cos.narrow(0, at, TOKENS), sin.narrow(0, at, TOKENS))

    q = torch.randn(BATCH, TOKENS, HEADS, HEAD, requires_grad=True)
    args = q, *tables(tokens=40), torch.tensor(4)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(model, *args)
        assert "depend on data" in fx_fusion.explain(model, *args).sites[0].reason


def test_a_graph_that_loses_its_sites_says_why():
    def model(x, scale):
        return site(x, scale) + torch.func.grad(lambda y: site(y, scale).sin().sum())(x)

    with pytest.warns(UserWarning, match=r"fuses nothing that needs a gradient, as .*torch\.func"):
        assert check(model, *learned()).kernels == []


def test_a_graph_with_no_site_says_nothing(recwarn):
    check(lambda x, scale: torch.func.grad(lambda y: (y * scale).sin().sum())(x), *learned())
    assert [each for each in recwarn if "fx_fusion" in str(each.message)] == []


def test_a_probe_that_fails_leaves_no_mode_on(monkeypatch):
    def model(x, scale):
        with torch.autocast("cpu"):
            low = torch.vmap(torch.cos)(x @ x.mT)
        return low, site(x, scale) @ x.mT

    def fail_at_the_cosine(node):
        assert node.target is not torch.cos
        return stock(node)

    stock, args = probing._is_plain, learned()
    monkeypatch.setattr(probing, "_is_plain", fail_at_the_cosine)
    with everywhere(), pytest.warns(UserWarning, match="fx_fusion failed"):
        got = torch.compile(model, backend="fx_fusion")(*args)
    assert_close(got[1], model(*args)[1])
    assert not torch.is_autocast_enabled("cpu")


def test_nodes_that_inductor_made_before_autograd_cost_no_other_site():
    """It moves the tanh in front of the concatenation, and leaves both without an example."""

    def model(x, scale):
        joined = torch.cat([x, x * 2], 1).tanh()
        return modulate(x, scale, 0), modulate(joined, scale, 0)

    assert "adaln_backward" in check(model, *learned()).kernels


@pytest.mark.skipif(torch.__version__ < "2.16", reason="in 2.11, stock Inductor fails on it")
def test_a_product_with_a_complex_number():
    def model(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * 1j).flatten(-2)

    args = [torch.randn(BATCH, TOKENS, HEADS, HEAD, requires_grad=True)]
    with everywhere():
        assert_close(step(torch.compile(model, backend="fx_fusion"), args), step(model, args))


def test_a_branch_reads_an_input_that_is_written_later():
    def model(x, scale, state, flag):
        branched = torch.cond(flag, torch.sin, torch.cos, (state[:3],))
        state.add_(1)
        return site(x, scale), branched

    args, state, flag = learned(), torch.randn(8, 5).T, torch.tensor(True)
    want = model(*args, state.clone(), flag)
    with everywhere():
        assert_close(torch.compile(model, backend="fx_fusion")(*args, state, flag), want)
