"""diffusers architectures outside the zoo, with the site counts that their source implies."""

import diffusers
import torch
from zoo import BATCH, COLS, FRAMES, ROWS, TEXT, TEXT_DIM

HEADS = {"num_attention_heads": 2, "attention_head_dim": 48}
SMALL = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 1}
MODELS = {}


def model(norm_rope, norm_only, rope_only, modulate):
    def register(recipe):
        MODELS[recipe.__name__] = recipe, (norm_rope, norm_only, rope_only, modulate)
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


@model(2, 0, 0, 3)
def ernie_image(make):
    inputs = {"hidden_states": make.image(), "timestep": make.timestep(), "text_bth": make.text()}
    return diffusers.ErnieImageTransformer2DModel(
        hidden_size=96, num_attention_heads=2, num_layers=1, ffn_hidden_size=64, in_channels=4,
        out_channels=4, text_in_dim=TEXT_DIM, rope_axes_dim=(16, 16, 16),
    ), {**inputs, "text_lens": torch.full((BATCH,), TEXT)}  # fmt: skip


@model(2, 4, 0, 3)
def krea2(make):
    inputs = denoising(
        make, make.randn(15, 4), encoder_hidden_states=make.randn(TEXT, 3, TEXT_DIM),
        timestep=make.sigma(), position_ids=make.ids(TEXT + 15, 3),
    )  # fmt: skip
    return diffusers.Krea2Transformer2DModel(
        **HEADS, in_channels=4, num_layers=1, num_key_value_heads=1, intermediate_size=64,
        text_hidden_dim=TEXT_DIM, num_text_layers=3, text_num_attention_heads=2,
        text_num_key_value_heads=2, text_intermediate_size=64, num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1, axes_dims_rope=(16, 16, 16),
    ), inputs  # fmt: skip


@model(2, 1, 0, 3)
def prx(make):
    return diffusers.PRXTransformer2DModel(
        in_channels=4, context_in_dim=TEXT_DIM, hidden_size=96, num_heads=2, depth=1,
        axes_dim=[24, 24],
    ), denoising(make, make.image(), timestep=make.sigma())  # fmt: skip


@model(2, 2, 0, 4)
def easyanimate(make):
    config = {**HEADS, "in_channels": 4, "out_channels": 4, "num_layers": 1, "patch_size": 2}
    return diffusers.EasyAnimateTransformer3DModel(
        **config, time_embed_dim=32, text_embed_dim=TEXT_DIM
    ), denoising(make, make.video())


@model(3, 1, 0, 3)
def lumina_next(make):
    table = torch.polar(torch.ones(8, 8, 12), torch.randn(8, 8, 12))
    inputs = denoising(
        make, make.image(), encoder_mask=make.text_mask(), image_rotary_emb=table,
        cross_attention_kwargs={},
    )  # fmt: skip
    return diffusers.LuminaNextDiT2DModel(
        hidden_size=96, num_layers=1, num_attention_heads=4, num_kv_heads=2,
        cross_attention_dim=TEXT_DIM,
    ), inputs  # fmt: skip


@model(0, 4, 2, 3)  # a ReLU lies between the norm and the rotation
def sana_video(make):
    return diffusers.SanaVideoTransformer3DModel(
        **SMALL, num_cross_attention_heads=2, cross_attention_head_dim=48, cross_attention_dim=96,
        caption_channels=TEXT_DIM, rope_max_seq_len=32,
    ), denoising(make, make.video())  # fmt: skip


@model(2, 2, 0, 3)
def skyreels_v2(make):
    config = {**SMALL, "text_dim": TEXT_DIM, "ffn_dim": 64, "rope_max_seq_len": 32}
    each_frame = {"timestep": make.timestep(FRAMES), "enable_diffusion_forcing": True}
    inputs = denoising(make, make.video(), **each_frame)
    return diffusers.SkyReelsV2Transformer3DModel(**config), inputs


@model(2, 2, 0, 3)
def ace_step(make):
    sigma = make.sigma().to(make.dtype)
    inputs = denoising(
        make, make.randn(15, 4), timestep=sigma, timestep_r=sigma / 2,
        context_latents=make.randn(15, 8),
    )  # fmt: skip
    return diffusers.AceStepTransformer1DModel(
        hidden_size=96, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4,
        num_key_value_heads=2, head_dim=24, in_channels=12, audio_acoustic_hidden_dim=4,
        encoder_hidden_size=TEXT_DIM,
    ), inputs  # fmt: skip


@model(4, 4, 0, 2)  # differential attention has two Q and two K
def stable_audio3(make):
    extra = {"timestep": make.sigma(), "global_hidden_states": make.randn(16)}
    return diffusers.StableAudio3DiTModel(
        io_channels=4, embed_dim=96, depth=1, num_heads=2, cond_token_dim=TEXT_DIM,
        global_cond_dim=16, num_memory_tokens=3,
    ), denoising(make, make.randn(4, 15), **extra)  # fmt: skip


@model(4, 0, 0, 3)
def longcat_audio(make):
    extra = {"timestep": make.sigma(), "encoder_attention_mask": make.text_mask()}
    return diffusers.LongCatAudioDiTTransformer(
        dit_dim=96, dit_depth=1, dit_heads=2, dit_text_dim=TEXT_DIM, latent_dim=4
    ), denoising(make, make.randn(15, 4), **extra)
