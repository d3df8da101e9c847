"""The snippets of the README and the recipes, as they are written, on tiny real models."""

import contextlib
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import diffusers
import pytest
import torch
import transformers
from harness import everywhere, ops_called
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from zoo import TEXT, TEXT_DIM, ZOO

CHECKOUT = Path(__file__).parent.parent
README = (CHECKOUT / "README.md").read_text()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def snippets(text, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


_, *SECTIONS = (CHECKOUT / "docs/recipes.md").read_text().split("\n## ")
RECIPES = {section.partition("\n")[0]: snippets(section) for section in SECTIONS}


def run(snippet, **names):
    names |= {"torch": torch, "device": DEVICE, "__name__": __name__}
    exec(snippet, names)
    return names


def sees_tokens():
    return run(RECIPES["FP8"][0].partition("fp8 = ")[0])["sees_tokens"]


@pytest.fixture(autouse=True)
def _leave_nothing_set():
    with everywhere(enabled=False), mock.patch.dict(os.environ):
        yield


@pytest.fixture
def pipe():
    """The text encoders are left out."""
    transformer, _ = ZOO["flux"](DEVICE, torch.bfloat16)
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.0).bfloat16()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, vae.to(DEVICE), None, None, None, None, transformer)
    shapes = (1, TEXT + 25, TEXT_DIM), (1, 16), (TEXT + 25, 3)
    text = [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]
    pipe.encode_prompt, pipe.default_sample_size = lambda **_: text, 16
    return pipe


@pytest.fixture
def llm():
    model, inputs = ZOO["qwen3"](DEVICE, torch.float32)
    return {"model": model, "inputs": inputs}


def assert_each_block_is_one_fused_graph(graphs):
    fused = [set(ops) for ops in graphs if ops]
    assert len(fused) == 2 and all({"adaln", "norm_rope", "linear_gelu"} <= ops for ops in fused)


def test_every_recipe_and_command_has_a_test():
    tests = "".join(name for name in globals() if name.startswith("test_"))
    assert [name for name in RECIPES if name.lower().replace(" ", "_") not in tests] == []
    (commands,) = snippets(README, "sh")
    assert [line.partition("#")[0].strip() for line in commands.splitlines()] == [
        "pip install .",  # test_wheel.py
        "python -m fx_fusion doctor",  # test_doctor.py
        "examples/run",
        "tests/run",
    ]


def test_the_readme(llm, without_codegen, capsys):
    compile_it, look_at_it = snippets(README)
    names = run(compile_it, **llm)
    assert "norm_rope" in without_codegen[0]
    run(look_at_it, **names)
    printed = capsys.readouterr().out
    assert "distance from eager" in printed and "sites fused" in printed


@pytest.mark.slow
def test_the_example(without_codegen, capsys):
    script = (CHECKOUT / "examples/run").read_text().split()[-1]
    runpy.run_path(str(CHECKOUT / script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "bfloat16" in printed and "not fused" not in printed
    assert ("time, ms" if DEVICE == "cuda" else "Nothing was timed") in printed


@pytest.mark.slow
def test_a_diffusers_pipeline(pipe, without_codegen, monkeypatch):
    monkeypatch.setattr(diffusers.FluxPipeline, "from_pretrained", lambda *_, **__: pipe)
    assert run(*RECIPES["A diffusers pipeline"], pipe=pipe)["image"].size == (16, 16)
    *blocks, decoder = without_codegen
    assert_each_block_is_one_fused_graph(blocks)
    assert {"group_moments", "conv_window"} == set(decoder)


@pytest.mark.slow
def test_fp8(pipe, without_codegen, monkeypatch):
    if DEVICE == "cpu":  # which torchao refuses, and which has no matmul for it
        monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda _: 0)
    run(*RECIPES["FP8"], pipe=pipe)
    with contextlib.suppress(*[RuntimeError] * (DEVICE == "cpu")):
        pipe("", num_inference_steps=1)
    assert "activation" in without_codegen[0]


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_mxfp8_and_nvfp4(pipe, without_codegen, monkeypatch, number):
    """Up to the first matmul, which only Blackwell has."""
    workflow = "torchao.prototype.mx_formats.inference_workflow"
    monkeypatch.setattr(f"{workflow}.is_sm_at_least_100", lambda: True)
    run(RECIPES["MXFP8 and NVFP4"][number], pipe=pipe, sees_tokens=sees_tokens())
    with contextlib.suppress(RuntimeError, ValueError):
        pipe("", num_inference_steps=1)
    assert "activation" in without_codegen[0]


@pytest.mark.slow
def test_loras(pipe, without_codegen):
    name = "transformer_blocks.0.ff.net.0.proj"
    before = pipe.transformer.get_submodule(name).weight.clone()
    shapes = {"A": (4, before.shape[1]), "B": (before.shape[0], 4)}
    lora = {f"transformer.{name}.lora_{k}.weight": torch.randn(v) / 8 for k, v in shapes.items()}
    run(*RECIPES["LoRAs"], pipe=pipe, lora=lora)
    pipe("", num_inference_steps=1)
    assert not pipe.transformer.get_submodule(name).weight.equal(before)
    assert_each_block_is_one_fused_graph(without_codegen)


@pytest.mark.slow
def test_offloading(pipe, without_codegen):
    run(*RECIPES["Offloading"], pipe=pipe)
    pipe("", num_inference_steps=1)
    assert_each_block_is_one_fused_graph(without_codegen)


@pytest.mark.slow
def test_layerwise_casting(pipe, without_codegen):
    run(*RECIPES["Layerwise casting"], pipe=pipe)
    pipe("", num_inference_steps=1)
    assert torch.float8_e4m3fn in {each.dtype for each in pipe.transformer.parameters()}
    assert_each_block_is_one_fused_graph(without_codegen)


@pytest.mark.slow
def test_cuda_graphs(llm, request):
    if DEVICE == "cpu":
        request.getfixturevalue("without_codegen")
    want = llm["model"](**llm["inputs"])[0]
    got = run(*RECIPES["CUDA graphs"], **llm)["output"]
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_saving_a_compiled_model(llm, tmp_path):
    for hits, snippet in enumerate(RECIPES["Saving a compiled model"]):
        torch._dynamo.reset()
        counters.clear()
        with fresh_cache():
            run(snippet, **llm, path=tmp_path / "artifacts")
            assert counters["inductor"]["fxgraph_cache_hit"] == hits
            with torch.no_grad():
                compiled = torch.compile(llm["model"], backend="fx_fusion")
                assert ops_called(lambda model: model(**llm["inputs"]), compiled)


@pytest.mark.slow
def test_training():
    model, inputs = ZOO["wan"](DEVICE, torch.float32)
    with torch.no_grad():
        batches = [(inputs, torch.zeros_like(model(**inputs)[0]))] * 2
    with everywhere():
        run(*RECIPES["Training"], model=model, batches=batches)
        called = ops_called(lambda: model(**inputs)[0].sum().backward())
    assert {"norm_rope_backward", "adaln_backward"} <= set(called)
    assert all(each.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.fixture
def _fresh_accelerate():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_accelerate")
def test_accelerate(llm, without_codegen):
    run(*RECIPES["accelerate"], **llm)
    assert "norm_rope" in without_codegen[0]


@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_accelerate")
def test_trainer(llm, without_codegen, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(llm["model"].config)
    dataset = [{"input_ids": ids.cpu(), "labels": ids.cpu()} for ids in llm["inputs"]["input_ids"]]
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=False):
        names = run(*RECIPES["Trainer"], model=model, dataset=dataset, path=str(tmp_path))
    assert names["metrics"]["train_loss"] > 0 and model.is_gradient_checkpointing
    assert {"norm_rope", "norm_rope_backward"} <= {op for ops in without_codegen for op in ops}


@pytest.mark.slow
@pytest.mark.parametrize("number", [0, 1])
def test_step_caches(pipe, without_codegen, number):
    run(RECIPES["Step caches"][number], pipe=pipe, ratios=torch.linspace(1, 0.9, 12))
    pipe("", num_inference_steps=12)
    assert {"adaln", "norm_rope", "linear_gelu"} <= {op for ops in without_codegen for op in ops}
    assert len(without_codegen) <= 8  # each graph once


@pytest.mark.slow
def test_generate(llm, without_codegen):
    model = transformers.AutoModelForCausalLM.from_config(llm["model"].config).to(DEVICE).eval()
    ids = llm["inputs"]["input_ids"][:1]
    want = model.generate(ids, max_new_tokens=8)
    assert run(*RECIPES["generate"], model=model, ids=ids)["tokens"].equal(want)
    assert len(without_codegen) == 2 and all("norm_rope" in ops for ops in without_codegen)


@pytest.mark.slow
def test_a_lora_on_a_quantised_base(without_codegen):
    model, inputs = ZOO["flux"](DEVICE, torch.bfloat16)
    with torch.no_grad():
        names = {"inputs": inputs, "target": torch.zeros_like(model(**inputs)[0])}
    run(*RECIPES["A LoRA on a quantised base"], model=model, sees_tokens=sees_tokens(), **names)
    ran = {op for ops in without_codegen for op in ops}
    assert {"norm_rope_backward", "adaln_backward"} <= ran
    assert any(each.grad.any() for name, each in model.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_an_application_that_compiles(llm, without_codegen):
    run(*RECIPES["An application that compiles"])
    options = {"guard_filter_fn": lambda guards: ["options" not in each.name for each in guards]}
    with torch.no_grad():
        torch.compile(llm["model"], backend="inductor", options=options)(**llm["inputs"])
    assert "norm_rope" in without_codegen[0]
