"""Real VAEs and a UNet at tiny sizes, called as their users call them."""

import copy
import json
from collections import Counter

import pytest
import torch
from harness import DEVICES, everywhere, relative_error

import fx_fusion
from benchmarks import vaes

# With the norms that stand in front of a convolution.
MODELS = {
    "flux": (vaes.FLUX, 13),
    "wan21": (vaes.WAN21, 18),
    "wan21_encoder": (vaes.WAN21_ENCODER, 12),
    "wan22": (vaes.WAN22, 18),
    "qwen_image": (vaes.QWEN_IMAGE, 18),
    "ltx2": (vaes.LTX2, 9),
    "sdxl_unet": (vaes.SDXL_UNET, 23),
}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad(), everywhere():
        yield


def with_trained_norms(model):
    """As they are built, each scale is one and each shift zero, which would hide a mistake."""
    for each in model.parameters():
        if each.squeeze().dim() == 1:
            each.add_(torch.randn_like(each) / 4)
    return model


def exactly(model):
    return torch.nn.Module.to(copy.deepcopy(model), torch.float64)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "qwen_image")) for x in MODELS]
)
def test_each_norm_is_fused(name, without_codegen):
    vae, norms = MODELS[name]
    model, args = vae.load("cpu", tiny=True, dtype=torch.float32)
    got = torch.compile(with_trained_norms(model), backend="fx_fusion", fullgraph=True)(*args)
    assert Counter(*without_codegen)["conv_window"] == norms
    assert relative_error(got, model(*args)) < 1e-5


def assert_decodes_like_eager(vae, latents):
    """In bf16, no further from float64 than eager mode is."""
    want = exactly(vae).decode(latents.double()).sample
    eager = vae.decode(latents).sample
    vae.decoder.compile(backend="fx_fusion")
    got = vae.decode(latents).sample
    assert got.stride() == eager.stride()
    assert relative_error(got, want) <= 1.1 * relative_error(eager, want)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_whole_wan_clip(device, request):
    graphs = request.getfixturevalue("without_codegen") if device == "cpu" else [["conv_window"]]
    vae = with_trained_norms(vaes.WAN21.build(device, tiny=True))
    assert_decodes_like_eager(vae, torch.randn(2, 16, 5, 4, 6, device=device).bfloat16())
    assert 0 < len(graphs) <= 4 and all("conv_window" in ops for ops in graphs)


@pytest.mark.slow
@pytest.mark.gpu
def test_tiles():
    vae = with_trained_norms(vaes.FLUX.build("cuda", tiny=True))
    vae.enable_tiling()
    assert_decodes_like_eager(vae, torch.randn(2, 16, 21, 30, device="cuda").bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compare_and_explain_take_a_decode(device, request):
    if device == "cpu":
        request.getfixturevalue("without_codegen")
    vae = vaes.QWEN_IMAGE.build(device, tiny=True, dtype=torch.float32)
    latents = torch.randn(1, 16, 1, 4, 6, device=device)
    rows = fx_fusion.explain(vae.decode, latents).sites
    assert {"conv_taps", "conv_window"} <= {row.kind for row in rows if row.fused}
    assert "conv_upsample" in {row.kind for row in rows}  # at this size a timing may decline it
    figures = json.loads(fx_fusion.compare(vae.decode, latents).to_json())
    assert 0 < figures["fx_fusion"]["from_eager"] < 5e-3
