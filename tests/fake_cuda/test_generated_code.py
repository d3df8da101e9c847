"""The code that a GPU gets. Some of Inductor's passes run for CUDA tensors alone."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from blocks import modulate, norm_rope, rope
from fake_cuda.old_values import check_writes
from fake_cuda.rig import fake, generate, needs_a_cuda_build, on_card
from fake_cuda.steps import steps_of
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_map_only

from benchmarks import blocks, uses, vaes
from benchmarks.case import Settings
from fx_fusion._compiler.ownership import Ownership
from fx_fusion._fusions.attention.fusion import SplitFusion
from fx_fusion._torch import attention
from fx_fusion.patterns.attention import finder as attention_finder

pytestmark = needs_a_cuda_build


def tensors(*shapes, dtype=torch.bfloat16, learned=0):
    """The first `learned` need gradients."""
    made = (torch.empty(shape, dtype=dtype) for shape in shapes)
    return fake([x.requires_grad_(at < learned) for at, x in enumerate(made)])


def real_block(name, use):
    """The block, its arguments and its keywords, as `benchmarks` uses it."""
    settings = Settings("cpu", True, (), use=use)
    with torch.no_grad():
        block, args, kwargs = blocks.load(name, "cpu", tiny=True)
        uses.apply(settings, [block], partial(block, *args, **kwargs))

    def leaf(x):
        is_stream = x.dtype == torch.bfloat16 and x.dim() <= 3
        return x.detach().requires_grad_(is_stream and uses.is_training(settings))

    def leaves(given):  # rotary tables come in tuples
        return tree_map_only(torch.Tensor, leaf, given, is_leaf=lambda x: isinstance(x, tuple))

    return fake(block), fake(leaves(list(args))), fake(leaves(kwargs))


def writes_of_a_block(name, use):
    block, args, kwargs = real_block(name, use)
    with torch.set_grad_enabled(use.startswith("train")):
        return check_writes(block, *args, **kwargs)


def block_cases():
    """Each use on each card. The blocks take turns, so that each meets each card."""
    names = list(blocks.BLOCKS)
    for arch, first in zip(
        (89, 90, 120), (0, 3, 5), strict=True
    ):  # the tiny Z-Image does not suit fp8
        for use, name in zip(uses.USES, names[first:] + names[:first], strict=True):
            is_quick = (arch, use) == (90, "lora_fp8_row")
            yield pytest.param(arch, use, name, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize(("arch", "use", "name"), list(block_cases()))
def test_nothing_reads_the_old_value_of_what_a_block_overwrites(arch, use, name):
    twins, wrong = on_card(arch, writes_of_a_block, name, use)
    assert wrong == []
    joins_its_streams = name in ("flux_double", "qwen_image", "hunyuan_video")
    assert twins or joins_its_streams or use.startswith("train") or use == "int8"


def attention_of_a_block(use):
    block, args, kwargs = real_block("wan22_5b", use)
    with (
        torch.no_grad(),
        mock.patch.multiple(attention_finder, FEWEST_KEYS=0, FEWEST_SCORES=0),
        mock.patch.object(SplitFusion, "why_slower", lambda *_: None),
        mock.patch("fx_fusion._fusions.attention.timing.fewest_keys", lambda *_: 0),
    ):
        (code,) = generate(block, *args, **kwargs)
    return [step.name for step in steps_of(code) if "attention" in step.name]


@pytest.mark.slow
@pytest.mark.parametrize(("use", "merge"), [("bf16", ["attention_merge_"]), ("fp8_row", [])])
def test_a_split_attention_is_merged_in_place_or_by_its_quantiser(use, merge):
    assert on_card(90, attention_of_a_block, use) == ["attention_parts", *merge] * 2


def code_of_a_decoder(name):
    model, args = getattr(vaes, name).load("meta", tiny=True)
    with torch.no_grad():
        return generate(fake(model), *fake(args))[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ops"), [("FLUX", "group_moments"), ("WAN22", "conv_window")])
def test_a_decoder_has_its_channels_last_and_leaves_inductor_no_norm(name, ops):
    code = on_card(90, code_of_a_decoder, name)
    assert f"fx_fusion_{ops}" in code and not re.search(
        "welford|linalg_vector_norm\\w*\\.run", code
    )
    results = re.findall(r"extern_kernels.convolution.*\n.*?\), \((.*?)\)", code)
    channels_first = [strides for strides in results if strides.split(", ")[1] != "1"]
    assert len(results) > 15 and len(channels_first) <= 1  # the one behind the attention


def casts_twice(x, cos, sin, weight):
    """torch 2.16 makes one cast of the two, behind the last hook for a pass of ours."""
    return rope(x.bfloat16(), cos, sin) @ weight, x.bfloat16() @ weight


def reads_its_neighbour(x, cos, sin, weight):
    q, other = (x.bfloat16() @ weight.repeat(1, 2)).chunk(2, -1)
    return norm_rope(q, cos, sin) @ weight, other.sin()


def reads_it_too(x, cos, sin, weight):
    q = x.bfloat16() @ weight
    return norm_rope(q, cos, sin) @ weight + q.sin()


def writes_of(function, is_proved=True):
    args = *tensors((1, 16, 4, 64), dtype=torch.float32), *tensors(*[(16, 1, 64)] * 2, (64, 64))
    proof = Ownership.may_overwrite if is_proved else lambda *_: True
    with torch.no_grad(), mock.patch.object(Ownership, "may_overwrite", proof):
        return check_writes(function, *args)


def test_casts_that_a_late_pass_merges_are_not_overwritten():
    assert on_card(90, writes_of, casts_twice)[1] == []


def test_the_check_tells_a_reader_of_the_old_value_from_one_beside_it():
    assert on_card(90, writes_of, reads_its_neighbour) == (["norm_rope_"], [])
    assert on_card(90, writes_of, reads_it_too) == ([], [])
    assert on_card(90, writes_of, reads_it_too, False) == (["norm_rope_"], ["norm_rope_"])


def launches_around_flex_attention():
    def model(x, scale, weight, cos, sin):
        q, k, v = (modulate(x, scale, scale) @ weight).unflatten(-1, (3, 2, 64)).unbind(2)
        mask = create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 256, 256, device=x.device)
        heads = (norm_rope(q, cos, sin), norm_rope(k, cos, sin), v)
        return flex_attention(*(each.transpose(1, 2) for each in heads), block_mask=mask)

    shapes = (2, 256, 128), (2, 1, 128), (128, 384), (256, 1, 64), (256, 1, 64)
    sources = generate(model, *tensors(*shapes, learned=3))
    return [sorted(set(re.findall(r"FxFusionKernel\('(\w+)'", each))) for each in sources]


@pytest.mark.slow
def test_flex_attention_keeps_its_sites_in_training():
    assert on_card(90, launches_around_flex_attention) == [
        ["adaln", "norm_rope"],
        ["adaln_backward", "norm_rope_backward", "sum_runs"],
    ]


def gradients_of_attention(how):
    """For each attention, its gradient's strides, and the step that wrote it."""

    def attend(q):
        return F.scaled_dot_product_attention(*[q.unflatten(2, (2, 64)).transpose(1, 2)] * 3)

    def model(x, weight):
        x = attend(x).transpose(1, 2).flatten(2) @ weight[:128]
        if how == "heads first":
            return attend(x).contiguous()
        joined = torch.cat([attend(x).transpose(1, 2).flatten(2), x.sin()], 2)
        return joined if how == "returned" else joined @ weight

    with mock.patch.object(attention, "_IS_FAULTY", True):
        _, backward = generate(model, *tensors((2, 136, 128), (256, 128), learned=2))
    steps, found = steps_of(backward), []
    for at, step in enumerate(steps):
        if step.name == "_scaled_dot_product_cudnn_attention_backward":
            gradient = step.reads[0]
            earlier = (x for x in steps[at::-1] for y in x.writes if y.storage == gradient.storage)
            found.append((gradient.tensor.stride(), next((x.name[:6] for x in earlier), "caller")))
    return found


@pytest.mark.parametrize(
    ("how", "writer"), [("projected", "mm"), ("returned", "triton"), ("heads first", "triton")]
)
def test_cudnn_attention_gets_each_gradient_in_one_layout(how, writer):
    usual = 136 * 128, 64, 128, 1
    assert on_card(90, gradients_of_attention, how) == [(usual, writer), (usual, "mm")]
