"""Graphs that are unusual but valid: each is fused or declined, and has eager's values."""

import pytest
import torch
import torch.nn.functional as F
from blocks import (
    BATCH,
    HEAD,
    TOKENS,
    WIDTH,
    assert_close,
    attend,
    check,
    heads,
    modulate,
    norm_rope,
    projection,
    rms_norm,
    tables,
)
from harness import DEVICES, everywhere, relative_error, run_compiled

import fx_fusion

pytestmark = pytest.mark.parametrize("device", DEVICES)


def modulation(device):
    return [torch.randn(BATCH, count, WIDTH, device=device) for count in (TOKENS, 1, 1)]


def test_tokens_chosen_by_a_mask(device):
    def model(x, scale, shift, keep, weight, cos, sin):
        kept = keep.nonzero()[:, 0]
        x = x[:, kept]
        x = x + shift * F.linear(modulate(x, scale, shift), weight, weight[0])
        q = heads(F.linear(modulate(x, shift, scale), weight, weight[0]))
        return x, norm_rope(q, cos[kept], sin[kept]).sum(-1)

    rest = projection(device), *tables(device)
    masks = torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 1, 0, 0, 0], [0] * 6], device=device).bool()
    ops = check(model, *modulation(device), masks[0], *rest, fullgraph=True).ops
    assert [op.rstrip("_") for op in ops] == ["adaln", "adaln", "norm_rope"]
    compiled = torch.compile(model, backend="fx_fusion", fullgraph=True)
    with everywhere(), torch.no_grad():
        for keep in masks:
            args = *modulation(device), keep.clone(), *rest
            assert_close(compiled(*args), model(*args))


def test_a_token_count_read_from_a_tensor(device):
    def model(x, scale, shift, count):
        tokens = count.item()
        torch._check(tokens >= 0)
        torch._check(tokens <= x.shape[1])
        return modulate(x[:, :tokens], scale, shift), modulate(x, shift, scale)[:, tokens:] * 2

    assert "adaln" in check(model, *modulation(device), torch.tensor(4), fullgraph=True).ops


def test_numbers_and_integers_where_floats_are_usual(device):
    def model(x, scale, shift):
        y, whole = x.clone(), (x * 8).long()
        y[:, :2].copy_(0)
        squares = (x * x).sum(-1, keepdim=True, dtype=torch.int64)
        return (
            modulate(y + x, scale, shift),
            x * torch.rsqrt(squares + 1.0) * (1 + scale),
            x / (2 * squares).clamp_min(1),
            rms_norm(whole.float()) * (1 + scale.int()) + shift,
            modulate((whole + whole).clamp(-3, 3) + x, scale > 0, shift),
        )

    assert check(model, *modulation(device)).ops


def test_a_norm_in_float64_keeps_its_precision(device):
    def model(x, scale, shift, cos, sin):
        normed = F.layer_norm(x.double(), (WIDTH,)).float()
        q = F.layer_norm(heads(x).double(), (HEAD,)).float()
        return normed * (1 + scale) + shift, q * cos + q.roll(HEAD // 2, -1) * sin

    x, *rest = *modulation(device), *tables(device)
    assert check(model, x + 1e6, *rest).ops == []
    assert ["float64" in row.reason for row in fx_fusion.explain(model, x, *rest).sites] == [
        True
    ] * 2


def test_a_partial_sum_that_would_overflow_in_float16(device):
    def model(q, mlp, weight):
        return F.linear(torch.cat([attend(q, q, q), mlp], -1), weight)

    weight = torch.tensor([50.0, -40.0]).repeat_interleave(16).repeat(8, 1).to(device).half()
    mlp = weight.new_full((1, 4, 16), 100.0)
    args, want = (mlp.view(1, 4, 2, 8).clone(), mlp, weight), weight.new_full((1, 4, 8), 16000.0)
    assert relative_error(run_compiled(model, *args).output, want) < 1e-3
    stored_call = torch.ops.fx_fusion.linear_cat(None, [mlp[0], mlp[0]], weight.T)
    assert relative_error(stored_call, want[0]) < 1e-3


def test_a_concatenation_does_not_see_a_later_write(device):
    def model(q, mlp, weight):
        joined = torch.cat([attend(q, q, q), mlp], -1)
        mlp.zero_()
        return joined @ weight

    x = modulation(device)[0]
    assert check(model, heads(x.clone()), x, projection(device, 2).T).output.abs().max() > 0


def test_a_linear_layer_with_no_input_channels(device):
    def model(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    x, weight, bias = (torch.randn(s, device=device).bfloat16() for s in ((6, 0), (16, 0), (16,)))
    want = F.gelu(bias, approximate="tanh").expand(6, 16)
    torch.testing.assert_close(run_compiled(model, x, weight, bias).output, want)
    torch.testing.assert_close(torch.ops.fx_fusion.linear_gelu(bias, x, weight.T), want)


def test_integers_that_are_broadcast_and_then_normalised(device):
    def model(x, scale, shift):
        wide = x.unsqueeze(1).expand(-1, 2, -1, -1).float()
        return rms_norm(wide) * (1 + scale[:, None]) + shift[:, None]

    x, scale, shift = modulation(device)
    assert check(model, (x * 9).int(), scale, shift).ops


@torch.library.custom_op("odd::double_", mutates_args=["x"], tags=[torch.Tag.needs_exact_strides])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_work_behind_a_site_reads_an_input_before_a_custom_op_writes_it(device):
    def model(x, base, weight, scale, shift, more, layer):
        y = rms_norm((x + base).float()).bfloat16() * weight * (1 + scale) + (shift + more)
        first, second = y.half(), y.half()
        double_(shift)
        return first, second @ layer, second

    x, *others = (torch.randn(2, 4, 16, device=device).bfloat16() for _ in range(5))
    inputs = x, others[0], x[:1, :1].clone(), *others[1:], x[0].T.half()
    want = model(*(each.clone() for each in inputs))
    compiled = run_compiled(model, *inputs)
    assert compiled.ops and relative_error(compiled.output, want) < 1e-2


def test_a_custom_op_writes_a_result_whose_size_depends_on_data(device):
    def model(x, keep, cos, sin, weight):
        q = x[:, keep].unflatten(-1, (HEAD, -1)).transpose(2, 3).contiguous()
        q = norm_rope(q, cos[:1], sin[:1])
        double_(q)
        return q.flatten(2) @ weight

    keep = torch.tensor([1, 0, 1, 1, 0, 1], device=device).bool()
    inputs = modulation(device)[0][:1], keep, *tables(device), projection(device)
    assert check(model, *inputs, fullgraph=True).ops == ["norm_rope_"]


def test_a_custom_op_writes_a_result_with_odd_strides_where_its_size_is_one(device):
    def model(x, cos, sin, weight):
        q = norm_rope(x, cos, sin)
        double_(q)
        return q.transpose(0, 3) * 2, q @ weight

    x = torch.randn(1, 7, 1, HEAD, device=device).transpose(0, 1)
    cos, sin = (each[:1] for each in tables(device))
    assert check(model, x, cos, sin, torch.randn(HEAD, 8, device=device)).ops


@pytest.mark.parametrize("write", ["by_index", "by_slice", "custom"])
def test_a_part_of_a_join_keeps_its_value_when_the_join_is_written(write, device):
    def model(x, scale, shift, rows):
        part = (y := modulate(x, scale, shift)).sin()
        whole = torch.cat([y, part], 1)
        if write == "custom":
            double_(whole)
        else:
            whole[:, rows if write == "by_index" else slice(7, 9)] = shift
        return whole, part.mT @ (part + whole[:, :1])  # Inductor may pad a result 6 wide

    assert check(model, *modulation(device), torch.tensor([1, 9], device=device)).ops


def test_a_result_beside_a_site_keeps_strides_that_depend_on_data(device):
    def model(x, keep, cos, sin):
        q = x.contiguous()[:, keep]
        return F.layer_norm(q.double(), (HEAD,)).float() * 2, norm_rope(q, cos[:1], sin[:1])

    x = torch.randn(HEAD, 2, 1, 6, device=device).permute(2, 3, 1, 0)
    inputs = x, torch.tensor([1, 0, 1, 1, 0, 1], device=device).bool(), *tables(device)
    compiled = check(model, *inputs, fullgraph=True)
    assert compiled.ops and compiled.output[0].is_contiguous()


def test_a_custom_op_writes_the_last_of_any_number_of_rows(device):
    def model(x, scale, shift, rows):
        double_(rows[-1])
        return modulate(x, scale, shift)

    assert check(model, *modulation(device), torch.randn(5, 8, device=device), dynamic=True).ops


def test_a_join_beside_a_site_is_channels_last_or_not_by_its_data(device):
    def model(x, keep, cos, sin):
        q = norm_rope(x[keep], cos[:1], sin[:1]).sin()
        return torch.cat([q[:, :, 1:], q[:, :, :1]], 2)

    x, keep = torch.randn(4, 1, 2, HEAD, device=device), torch.arange(4, device=device) > 0
    assert check(model, x, keep, *tables(device), fullgraph=True).ops
