"""transformers architectures outside the zoo, with the site counts that their source implies."""

import torch
import transformers
from zoo import BATCH

SMALL = {
    "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4,
}  # fmt: skip
MODELS = {}


def model(model_type, counts, inputs, **options):
    """`counts` are those of norm_rope, norm_only and rope_only."""

    def recipe(make):
        config = transformers.AutoConfig.for_model(model_type, **{**SMALL, **options})
        return transformers.AutoModel.from_config(config), inputs(make)

    MODELS[model_type] = recipe, (*counts, 0)


def language_model(model_type, counts, **options):
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    options = {**tokens, "num_key_value_heads": 2, "head_dim": 32, **options}
    model(model_type, counts, lambda _: {"input_ids": torch.randint(3, 64, (BATCH, 13))}, **options)


language_model("olmo2", (2, 0, 0))
language_model("cohere", (2, 0, 0), use_qk_norm=True)
language_model("apertus", (2, 0, 0))
language_model("persimmon", (2, 0, 0))
# With a choice of experts, one rounding could send a token to the other.
language_model("gpt_oss", (0, 0, 2), num_local_experts=2, num_experts_per_tok=2)
language_model("glm4", (0, 0, 2))
language_model("phi3", (0, 0, 2))
language_model("stablelm", (0, 0, 2))
language_model("gpt_neox", (0, 0, 2))
language_model("gptj", (0, 0, 2), rotary_dim=16)
language_model("llama4_text", (0, 2, 2), moe_layers=[], intermediate_size_mlp=96)
language_model("hunyuan_v1_dense", (0, 2, 2))
language_model("modernbert", (0, 0, 2), cls_token_id=1, sep_token_id=2)
language_model(  # V is normed too
    "gemma4_text", (2, 1, 0), global_head_dim=32, vocab_size_per_layer_input=64,
    hidden_size_per_layer_input=16,
)  # fmt: skip

LATENT = {
    "num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 40, "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16, "head_dim": 16, "v_head_dim": 32, "first_k_dense_replace": 1,
}  # fmt: skip
language_model("deepseek_v2", (0, 0, 2), **LATENT)
language_model("deepseek_v3", (0, 0, 2), **LATENT)


def picture(make):
    return {"pixel_values": make.randn(3, 12, 20)}


def clip(make):
    return {"pixel_values_videos": make.randn(4, 3, 12, 12), "skip_predictor": True}


def patches_with_positions(make):
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(3)).expand(BATCH, -1, -1)
    return {"pixel_values": make.randn(18, 48), "pixel_position_ids": positions}


def packed_patches(make):
    return {
        "hidden_states": make.randn(12, 96).flatten(0, 1),
        "grid_thw": torch.tensor([[1, 4, 6]]),
    }


model("dinov3_vit", (0, 0, 2), picture, patch_size=4, num_register_tokens=2)
model(  # each of the three axes is a rotation of its own
    "vjepa2", (0, 0, 6), clip, patch_size=4, crop_size=12, frames_per_clip=4, pred_hidden_size=24,
    pred_num_hidden_layers=1,
)  # fmt: skip
model(
    "gemma4_vision", (2, 1, 0), patches_with_positions, num_key_value_heads=4, head_dim=32,
    patch_size=4, position_embedding_size=16,
)  # fmt: skip
model(
    "qwen3_vl_vision", (0, 0, 2), packed_patches, depth=1, num_heads=4, patch_size=4,
    out_hidden_size=32, num_position_embeddings=16, deepstack_visual_indexes=[],
)  # fmt: skip
