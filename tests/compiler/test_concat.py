"""The concatenations beside attention go, and the values stay."""

import pytest
import torch
import torch.nn.functional as F
from blocks import TOKENS, WIDTH, assert_close, attend, check, heads, projection, steps
from harness import DEVICES, run_compiled

import fx_fusion


def single_stream(x, weight, bias):
    joined = torch.cat([attend(*[heads(x)] * 3), F.relu(x).repeat(1, 1, 2)], -1)
    return F.linear(joined, weight, bias)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("concat", [True, False])
def test_attention_joined_with_the_mlp(device, concat):
    x, bias = torch.randn(2, TOKENS, WIDTH, device=device), torch.randn(WIDTH, device=device)
    with fx_fusion.config.patch(concat=concat):
        compiled = check(single_stream, x, projection(device, parts=3), bias)
    assert compiled.ops == ["linear_cat"] * concat


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("batch", "copies"), [(1, False), (2, True)])
def test_the_values_of_two_streams_are_written_in_place(device, batch, copies):
    def model(q, text, image, weight):
        return attend(q, q, torch.cat([heads(text @ weight), heads(image @ weight)], 1))

    q, text, image = (torch.randn(batch, tokens, WIDTH, device=device) for tokens in (16, 8, 8))
    found = steps(check(model, heads(q), text, image, projection(device)))
    assert ("kernel" in found[: found.index("attention")]) == copies


def test_a_concatenation_has_a_row_in_the_report():
    args = torch.randn(2, TOKENS, WIDTH), projection(parts=3), torch.randn(WIDTH)
    (fused,) = fx_fusion.explain(single_stream, *args).sites
    assert (fused.kind, fused.fused) == ("concat", True)
    halves = [each.half() for each in args]
    assert "overflow" in fx_fusion.explain(single_stream, *halves).sites[0].reason
    with fx_fusion.config.patch(strict=True):
        assert run_compiled(single_stream, *halves).ops == []


@torch.library.custom_op("tests::gemm_4bit", mutates_args=())
def gemm_4bit(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


gemm_4bit.register_fake(torch.matmul)


def test_what_a_librarys_matmul_loses_has_a_row():
    def model(q, x, weight, out):
        v = torch.cat([heads(gemm_4bit(each, weight)) for each in (x, x.sin())], 1)
        hidden = F.gelu(gemm_4bit(q, weight), approximate="tanh")
        return gemm_4bit(torch.cat([attend(heads(q), heads(q), v), hidden], -1), out)

    q, x = torch.randn(1, 16, WIDTH), torch.randn(1, 8, WIDTH)
    rows = fx_fusion.explain(model, q, x, projection(), projection(parts=2).T).sites
    assert sorted(row.kind for row in rows) == ["concat", "concat", "linear_gelu"]
    assert all("quantised weights" in row.reason for row in rows)


def test_linear_cat_keeps_its_dtype_under_autocast():
    parts, weight = [torch.randn(3, 8), torch.randn(3, 4)], torch.randn(12, 5)
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.ops.fx_fusion.linear_cat(None, parts, weight)
    assert_close(got, torch.cat(parts, 1) @ weight)
