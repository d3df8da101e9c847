"""Every spelling is found, fused with nothing left over, and as accurate as eager."""

import itertools

import pytest
import spelled_adaln
import spelled_norm_rope
import torch
from rewritten import checked, inputs_of
from spelled_norm_rope import CASES, adjacent, halves


def cases():
    for name, symbolic in zip(CASES, itertools.cycle((torch.float32, torch.float16))):
        yield name, torch.bfloat16, False
        other = torch.float16 if symbolic == torch.float32 else torch.float32
        for dtype, dynamic in ((symbolic, True), (other, False)):
            yield pytest.param(name, dtype, dynamic, marks=pytest.mark.slow)


def check_case(name, dtype, dynamic, **sizes):
    function, counts, launches, leftovers = CASES[name]
    result = checked(function, *inputs_of(function, dtype, **sizes), dynamic=dynamic)
    assert (result.fused, result.reasons) == (counts, [])
    assert (len(result.launches), sorted(result.leftovers)) == (launches, sorted(leftovers))


@pytest.mark.parametrize(("name", "dtype", "dynamic"), list(cases()), ids=str)
def test_spelling(name, dtype, dynamic, request):
    if name == "axes_in_the_tensor_with_a_table_each":
        request.getfixturevalue("whether_or_not_it_pays")  # its cat would take a second pass
    if dynamic and name == "tokens_reshaped_to_frames" and torch.__version__ < "2.15":
        pytest.skip("frames · (tokens // frames) is not proved to be tokens")
    check_case(name, dtype, dynamic)


@pytest.mark.parametrize(
    "name",
    ["complex64", "partial_halves", "norm_concat_rotate", "table_plus_embedding_for_each_token"],
)
def test_every_dimension_symbolic(name):
    check_case(name, torch.bfloat16, dynamic=True)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("complex128_a_sample_at_a_time", [(2, 9, 32), (32,), (7, 1, 8)]),
        ("axes_in_the_normed_tensor", [(2, 7, 3, 16), (16,), (7, 1, 16), (7, 1, 16)]),
    ],
)
def test_spellings_that_are_left_out_with_a_batch_say_so(name, shapes):
    function = CASES[name][0]
    dtypes = [each.dtype for each in inputs_of(function)]
    inputs = [torch.randn(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    result = checked(function, *inputs)
    assert "norm_rope" not in result.fused
    assert result.reasons


@pytest.mark.parametrize("width", [2, 40, 72, 80, 96, 112, 512])
@pytest.mark.parametrize("name", ["library_rms_norm", "adjacent_by_unbind"])
def test_head_size(name, width):
    check_case(name, torch.bfloat16, dynamic=False, D=width)


@pytest.mark.parametrize(
    "name",
    [
        "transposed_first", "addcmul_into_each_half", "matrix_by_a_sum",
        "layer_norm_by_hand_with_a_weight_for_each_head", "chosen_by_where",
    ],
)  # fmt: skip
@pytest.mark.parametrize("size", [1, 4])
def test_axes_of_one_size(name, size):
    check_case(name, torch.float32, dynamic=False, B=size, S=size, H=size, D=4)


@pytest.mark.parametrize("rotate", [halves, adjacent])
def test_eps_as_a_graph_input(rotate):
    def function(q, cos, sin, eps):
        return rotate(q * torch.rsqrt(q.square().mean(-1, keepdim=True) + eps), cos, sin)

    inputs = inputs_of(spelled_norm_rope.no_weight, torch.float32)
    result = checked(function, *inputs, 0.25, dynamic=True)
    values = [node.meta["val"] for node in result.after.find_nodes(op="placeholder")]
    assert any(isinstance(each, torch.Tensor) and each.dim() == 0 for each in values)
    assert (result.fused, result.leftovers) == ({"norm_rope": 1}, [])


def test_clamp_keeps_an_overflow_of_float16_finite():
    def function(x, y, gate, scale, shift):
        x = (x + gate * y).clip(-65504, 65504)
        return x, spelled_adaln.modulate(x, scale, shift)

    x, y, gate, scale, shift = inputs_of(spelled_adaln.clamped, torch.float16)
    result = checked(function, x, y * 10000, gate * 8, scale, shift)
    assert result.output[0].max() == 65504
    assert (result.fused, result.leftovers) == ({"modulate": 1}, [])


@pytest.mark.parametrize("name", spelled_adaln.LINEAR_GELU)
def test_linear_gelu(name):
    function = spelled_adaln.LINEAR_GELU[name]
    result = checked(function, *inputs_of(function))
    assert (result.fused, result.leftovers) == ({"linear_gelu": 1}, [])
