"""Real models with PEFT's LoRAs, unmerged."""

from collections import Counter
from functools import partial
from itertools import pairwise

import diffusers
import peft
import pytest
import torch
from harness import DEVICES, everywhere, relative_error
from torch._dynamo.utils import counters
from zoo import ZOO

import fx_fusion
from benchmarks import uses


def fused_kinds(model, inputs):
    return Counter(row.kind for row in fx_fusion.explain(model, **inputs).sites if row.fused)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "wan" else pytest.mark.slow) for name in ZOO]
)
@torch.no_grad()
def test_a_lora_on_every_token_layer_costs_no_site(name):
    model, inputs = ZOO[name]("cpu", torch.bfloat16)
    layers = uses.token_layers([model], partial(model, **inputs), uses.FEWEST_TINY_TOKENS)
    plain = fused_kinds(model, inputs)
    uses.add_adapters(model, layers, rank=4)
    adapted = fused_kinds(model.eval(), inputs)
    assert adapted.pop("linear_sum") > 0
    assert adapted == plain


def tiny_pipeline(device):
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=4, latent_channels=4, shift_factor=0.0
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler, vae, None, None, None, None, transformer).to(device)


def adapter(seed, rank):
    """The weights of a LoRA on each linear layer of the blocks."""
    model = tiny_pipeline("cpu").transformer
    torch.manual_seed(seed)
    layers = {each for each in model.modules() if isinstance(each, torch.nn.Linear)}
    names = [name for name, each in model.named_modules() if each in layers and "blocks" in name]
    model.add_adapter(peft.LoraConfig(r=rank, target_modules=names, init_lora_weights=False))
    return {f"transformer.{k}": v for k, v in peft.get_peft_model_state_dict(model).items()}


def images_and_compiles(device, backend):
    """After each change of the adapter, the image and the count of graphs so far."""
    torch._dynamo.reset()
    counters.clear()
    first, second, pipeline = adapter(1, rank=4), adapter(2, rank=2), tiny_pipeline(device)
    pipeline.enable_lora_hotswap(target_rank=4)
    pipeline.load_lora_weights(first, adapter_name="style")
    if backend:
        pipeline.transformer.compile(backend=backend)
    torch.manual_seed(3)
    prompt = {"prompt_embeds": torch.randn(1, 8, 32), "pooled_prompt_embeds": torch.randn(1, 32)}
    prompt = {name: each.to(device) for name, each in prompt.items()}
    changes = (
        lambda: None,
        lambda: pipeline.load_lora_weights(second, adapter_name="style", hotswap=True),
        lambda: pipeline.set_adapters("style", 0.3),
        pipeline.disable_lora,
    )
    for change in changes:
        change()
        options = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
        image = pipeline(**prompt, **options, generator=torch.Generator().manual_seed(4)).images
        yield image, counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_pipeline_loads_swaps_scales_and_disables_adapters(device, caplog):
    with everywhere(), caplog.at_level("INFO", "fx_fusion"):
        eager, stock, ours = (
            list(images_and_compiles(device, backend))
            for backend in (None, "inductor", "fx_fusion")
        )
    assert "linear_sum" in caplog.text
    for (want, _), (_, most), (got, compiles) in zip(eager, stock, ours, strict=True):
        assert relative_error(got, want) < 1e-4
        assert compiles <= most
    assert min(relative_error(a, b) for (a, _), (b, _) in pairwise(eager)) > 1e-3
