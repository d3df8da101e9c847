"""The backend as diffusers, transformers and PEFT use torch.compile."""

import copy
import itertools

import diffusers
import peft
import pytest
import torch
import transformers
from blocks import assert_close
from harness import DEVICES, Compiled, everywhere, relative_error, run_compiled
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_map_only
from zoo import ZOO

SLOW_ON_THE_CPU = [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]]


@pytest.fixture(autouse=True)
def _fused_inference():
    counters.clear()
    with everywhere(), torch.no_grad():
        yield


@pytest.mark.parametrize("device", DEVICES)
def test_repeated_blocks_compile_once(device):
    model, inputs = ZOO["wan"](device, torch.float32)
    for _ in range(2):
        model.blocks.append(copy.deepcopy(model.blocks[0]))
        model.blocks[-1].attn1.norm_q.weight.normal_()
    want = model(**inputs)[0]
    model.compile_repeated_blocks(backend="fx_fusion", fullgraph=True)
    got, (code,) = run_and_get_code(lambda: model(**inputs)[0])
    assert counters["stats"]["unique_graphs"] == 1
    assert "norm_rope_" in Compiled(got, code).ops
    assert relative_error(got, want) < 2e-5


@pytest.mark.parametrize("device", DEVICES)
def test_a_lora_on_the_projections(device):
    model, inputs = ZOO["qwen3"](device, torch.float32)
    plain = model(**inputs)[0]
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora).eval()
    compiled, want = run_compiled(model, **inputs), model(**inputs)[0]
    assert [op for op in compiled.ops if op.startswith("norm_rope")] == ["norm_rope_"]
    assert relative_error(compiled.output[0], want) < 2e-5 < relative_error(plain, want)


@pytest.mark.parametrize("device", SLOW_ON_THE_CPU)
def test_generate_with_a_static_cache(device):
    config = transformers.Qwen3Config(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        initializer_range=0.2,
    )
    model = transformers.Qwen3ForCausalLM(config).to(device).eval()
    prompt = torch.randint(3, 64, (2, 5), device=device)

    def generate(**options):
        result = model.generate(
            prompt,
            max_new_tokens=6,
            do_sample=False,
            cache_implementation="static",
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return result.sequences, result.logits

    want = generate(disable_compile=True)
    compile_config = transformers.CompileConfig(backend="fx_fusion", fullgraph=True)
    compile_config._compile_all_devices = True
    got, sources = run_and_get_code(lambda: generate(compile_config=compile_config))
    ops = Compiled(got, "\n".join(sources)).ops
    assert [op.rstrip("_") for op in ops if op.startswith("norm_rope")] == ["norm_rope"] * 2
    assert_close(got, want)


def denoise(model, inputs, name, seed):
    """20 Euler steps of flow matching, with the latents kept in float32 between them."""
    like, generator = inputs["hidden_states"], torch.Generator().manual_seed(seed)
    latents = torch.randn(like.shape, generator=generator).to(like.device)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    scheduler.set_timesteps(20)
    sigmas = scheduler.sigmas.tolist()
    for sigma, following in itertools.pairwise(sigmas):
        # FLUX multiplies by 1000 in its own dtype, which is exact only for these.
        time = round(sigma * 2) / 2 if name == "flux" else 1000 * sigma
        timestep = torch.full_like(inputs["timestep"], time)
        step = inputs | {"hidden_states": latents.to(like.dtype), "timestep": timestep}
        latents = latents + (following - sigma) * model(**step)[0].float()
    return latents


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_a_denoising_loop_ends_as_near_to_float32_as_inductor(device, name, record_property):
    model, inputs = ZOO[name](device, torch.bfloat16)
    wide = tree_map_only(torch.Tensor, torch.Tensor.float, inputs)
    assert "norm_rope_" in run_compiled(model, **inputs).ops

    def ends(model, inputs):
        return [denoise(model, inputs, name, seed) for seed in range(8)]

    exact = ends(copy.deepcopy(model).float(), wide)
    ours = relative_error(ends(torch.compile(model, backend="fx_fusion"), inputs), exact)
    stock = relative_error(ends(torch.compile(model), inputs), exact)
    record_property("error_ratio", round(ours / stock, 3))
    assert ours <= stock
