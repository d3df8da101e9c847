"""Our matmul ops as library calls in the generated code."""

import re

import pytest
import torch
import torch.nn.functional as F
from blocks import assert_close, check
from direct_on_cpu import directly
from harness import DEVICES, everywhere, first_call, relative_error, run_compiled

from fx_fusion._fusions.concat.op import linear_cat
from fx_fusion._fusions.linear_gelu.op import linear_gelu
from fx_fusion._fusions.linear_sum.op import linear_sum
from fx_fusion._library import matmuls


@pytest.fixture(params=DEVICES)
def device(request):
    with directly(request.param), everywhere(), torch.no_grad():
        yield request.param


def library_calls(compiled):
    return re.findall(r"^ +torch\.(mm|addmm|_addmm_activation)\(", compiled.code, re.MULTILINE)


def new(device, *shapes):
    return [torch.randn(shape, device=device) / 4 for shape in shapes]


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_linear", [True, False], ids=["weight by columns", "weight by rows"])
def test_parts_accumulate_from_the_narrowest(device, has_bias, is_linear):
    def model(bias, wide, narrow, weight):
        weight = weight[1:].T if is_linear else weight[:, 1:]
        return linear_cat(bias if has_bias else None, [wide, narrow.sin()], weight)

    args = new(device, (16,), (6, 24), (6, 8), (17, 32) if is_linear else (32, 17))
    compiled = check(model, *args)
    assert library_calls(compiled) == ["addmm" if has_bias else "mm", "addmm"]
    assert re.search(r"\(8, 16\).*# fx_fusion::linear_cat", compiled.code)


def test_a_new_row_count_under_autocast(device):
    def model(first, second, weight):
        return linear_cat(None, [first, second], weight)

    with torch.autocast(device, torch.bfloat16):
        compiled, first = first_call(model, *new(device, (6, 8), (6, 4), (12, 5)), dynamic=True)
        args = new(device, (9, 8), (9, 4), (12, 5))
        got = compiled(*args)
    assert library_calls(first) == ["mm", "addmm"]
    assert_close(got, torch.cat(args[:2], 1) @ args[2])


@pytest.mark.parametrize("options", [{}, {"max_autotune": True}], ids=str)
def test_the_gelu_stays_in_its_matmul(device, options):
    def model(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias), approximate="tanh")

    def stored(x, weight, bias):
        return linear_gelu(bias, x, weight.T)

    args = [each.bfloat16() for each in new(device, (64, 32), (48, 32), (48,))]
    compiled = run_compiled(stored, *args, compile_options={"options": options})
    assert (compiled.ops, library_calls(compiled)) == (["linear_gelu"], ["_addmm_activation"])
    exact = model(*(each.double() for each in args))
    assert relative_error(compiled.output, exact) <= 1.1 * relative_error(model(*args), exact)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_last_product_is_not_rounded_on_its_own(device, dtype, is_compiled):
    def model(low, up, x, weight):
        return linear_sum(None, [low, x], [up, weight], [0.25, 1.0], False)

    args = [each.to(dtype) for each in new(device, (128, 8), (8, 256), (128, 256), (256, 256))]
    got = run_compiled(model, *args).output if is_compiled else model(*args)
    exact = model(*(each.double() for each in args))
    assert relative_error(got, exact) <= 1.05 * relative_error(exact.to(dtype), exact)


def test_the_op_keeps_its_edge_cases(device):
    def model(bias, x, weight, part, rows):
        return linear_gelu(bias, x, weight), linear_cat(None, [part, part], rows)

    rows = torch.tensor([50.0, -40.0], device=device).repeat_interleave(16)[:, None].repeat(1, 8)
    part = torch.full((4, 16), 100.0, device=device).half()
    args = *new(device, (16,), (6, 0), (0, 16)), part, rows.half()
    compiled = check(model, *args)
    assert (compiled.ops, library_calls(compiled)) == (["linear_gelu", "linear_cat"], [])
    assert compiled.output[1].isfinite().all()


@pytest.mark.parametrize("gelu", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_a_sum_of_scaled_matmuls(device, count, gelu, monkeypatch):
    alphas = (0.5, 1, -2.0)[:count]

    def as_sum(bias, parts, weight):
        products = [matmuls.Term(x, weight, a) for x, a in zip(parts, alphas, strict=True)]
        return matmuls.Sum(bias, products, gelu)

    monkeypatch.setitem(matmuls.SUMS, linear_cat, as_sum)
    *parts, weight = new(device, *[(6, 8)] * count, (8, 16))
    options = {"options": {"fx_graph_cache": False}}
    compiled = run_compiled(lambda: linear_cat(None, parts, weight), compile_options=options)
    want = sum(alpha * x @ weight for x, alpha in zip(parts, alphas, strict=True))
    if gelu:  # torch's epilogue is the tanh GELU on CUDA only
        want = F.gelu(want, approximate="tanh" if device == "cuda" else "none")
    assert len(library_calls(compiled)) == count
    assert_close(compiled.output, want)
