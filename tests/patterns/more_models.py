"""Architectures outside the zoo, with the site counts that their source code implies."""

import diffusers
import torch
import transformers
from zoo import BATCH, COLS, FRAMES, ROWS, TEXT, TEXT_DIM, _cast, _Inputs, _randomise

KINDS = ("norm_rope", "norm_only", "rope_only", "modulate")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 48}
SMALL = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 1}
MODELS = {}


def build(name, dtype):
    torch.manual_seed(0)
    with torch.no_grad():
        model, inputs = MODELS[name][0](_Inputs(torch.device("cpu"), dtype))
        _randomise(model)
    _cast(model, dtype)
    return model.eval().requires_grad_(False), inputs


def model(*counts):
    def register(recipe):
        MODELS[recipe.__name__] = recipe, dict(zip(KINDS, counts, strict=True))
        return recipe

    return register


def denoising(make, latents, **extra):
    common = {"encoder_hidden_states": make.text(), "timestep": make.timestep()}
    return {"hidden_states": latents, **common, **extra}


@model(6, 0, 0, 6)
def chroma(make):
    ids = {"img_ids": make.ids(15, 3), "txt_ids": make.ids(TEXT, 3)}
    return diffusers.ChromaTransformer2DModel(
        **SMALL, num_single_layers=1, joint_attention_dim=TEXT_DIM, axes_dims_rope=(16, 16, 16),
        approximator_hidden_dim=32, approximator_layers=1,
    ), denoising(make, make.randn(15, 4), **ids)  # fmt: skip


@model(2, 2, 0, 3)
def ltx_video(make):
    grid = {"num_frames": FRAMES, "height": ROWS, "width": COLS}
    latents = make.randn(FRAMES * ROWS * COLS, 4)
    inputs = denoising(make, latents, encoder_attention_mask=make.text_mask(), **grid)
    text = {"cross_attention_dim": 96, "caption_channels": TEXT_DIM}
    return diffusers.LTXVideoTransformer3DModel(**SMALL, **text), inputs


@model(4, 4, 0, 8)
def mochi(make):
    config = {**SMALL, "num_layers": 2, "pooled_projection_dim": 32, "text_embed_dim": TEXT_DIM}
    inputs = denoising(make, make.video(), encoder_attention_mask=make.text_mask())
    return diffusers.MochiTransformer3DModel(**config), inputs


@model(2, 0, 0, 4)
def cogview4(make):
    sizes = dict.fromkeys(("original_size", "target_size", "crop_coords"), make.timestep(2))
    config = {**SMALL, "text_embed_dim": TEXT_DIM, "time_embed_dim": 32, "condition_dim": 8}
    return diffusers.CogView4Transformer2DModel(**config), denoising(make, make.image(), **sizes)


@model(6, 0, 0, 5)
def lumina2(make):
    return diffusers.Lumina2Transformer2DModel(
        in_channels=4, hidden_size=96, num_layers=1, num_refiner_layers=1, num_attention_heads=4,
        num_kv_heads=2, axes_dim_rope=(8, 8, 8), cap_feat_dim=TEXT_DIM,
    ), denoising(make, make.image(), encoder_attention_mask=make.text_mask())  # fmt: skip


@model(0, 6, 0, 6)
def auraflow(make):
    return diffusers.AuraFlowTransformer2DModel(
        **HEADS, sample_size=16, num_mmdit_layers=1, num_single_dit_layers=1,
        joint_attention_dim=TEXT_DIM, caption_projection_dim=96, pos_embed_max_size=64,
    ), denoising(make, make.image())  # fmt: skip


@model(0, 0, 0, 3)
def pixart(make):
    config = {**SMALL, "cross_attention_dim": 96, "caption_channels": TEXT_DIM, "sample_size": 16}
    return diffusers.PixArtTransformer2DModel(**config), denoising(make, make.image())


@model(0, 0, 0, 3)
def sana(make):
    return diffusers.SanaTransformer2DModel(
        **SMALL, num_cross_attention_heads=2, cross_attention_head_dim=48, cross_attention_dim=96,
        caption_channels=TEXT_DIM,
    ), denoising(make, make.image())  # fmt: skip


@model(4, 2, 0, 6)
def kandinsky5(make):
    inputs = denoising(
        make, make.video().movedim(1, -1), pooled_projections=make.randn(16),
        visual_rope_pos=[torch.arange(size) for size in (FRAMES, ROWS, COLS)],
        text_rope_pos=torch.arange(TEXT),
    )  # fmt: skip
    return diffusers.Kandinsky5Transformer3DModel(
        in_text_dim=TEXT_DIM, in_text_dim2=16, time_dim=32, model_dim=128, ff_dim=96,
        num_text_blocks=1, num_visual_blocks=1,
    ), inputs  # fmt: skip


@model(0, 0, 6, 3)  # each of the three axes is a rotation of its own
def allegro(make):
    tables = [(torch.randn(8, 16), torch.randn(8, 16)) for _ in range(3)]
    positions = [torch.randint(8, (1, FRAMES * ROWS * COLS)) for _ in range(3)]
    config = {**SMALL, "cross_attention_dim": 96, "caption_channels": TEXT_DIM}
    inputs = denoising(make, make.video(), image_rotary_emb=(tables, positions))
    return diffusers.AllegroTransformer3DModel(**config), inputs


def language_model(model_type, counts, **options):
    def recipe(make):
        config = transformers.AutoConfig.for_model(
            model_type, vocab_size=64, hidden_size=128, intermediate_size=96, num_hidden_layers=1,
            num_attention_heads=4, num_key_value_heads=2, head_dim=32, pad_token_id=0,
            bos_token_id=1, eos_token_id=2, **options,
        )  # fmt: skip
        inputs = {"input_ids": torch.randint(3, 64, (BATCH, 13))}
        return transformers.AutoModel.from_config(config), inputs

    MODELS[model_type] = recipe, dict(zip(KINDS, (*counts, 0), strict=True))


language_model("olmo2", (2, 0, 0))
language_model("cohere", (2, 0, 0), use_qk_norm=True)
language_model("apertus", (2, 0, 0))
language_model("persimmon", (2, 0, 0))
language_model("gpt_oss", (0, 0, 2), num_local_experts=2, num_experts_per_tok=1)
language_model("glm4", (0, 0, 2))
language_model("phi3", (0, 0, 2))
language_model("stablelm", (0, 0, 2))
language_model("gpt_neox", (0, 0, 2))
language_model("gptj", (0, 0, 2), rotary_dim=16)
language_model("llama4_text", (0, 2, 2), moe_layers=[], intermediate_size_mlp=96)
language_model("hunyuan_v1_dense", (0, 2, 2))
