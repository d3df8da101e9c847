"""Tiny real models that have no site. Each entry builds a model and its inputs."""

import diffusers
import torch
import transformers as hf
from torch import randn

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2}
SEQ2SEQ = {"d_model": 32, "vocab_size": 64, "pad_token_id": 0, "use_cache": False}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}


def ids():
    return torch.randint(1, 64, (2, 7))


def tiny_vae():
    widths = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), (8, 8))
    depths = dict.fromkeys(("num_encoder_blocks", "num_decoder_blocks"), (1, 1))
    return diffusers.AutoencoderTiny(**widths, **depths), {"sample": randn(1, 3, 16, 16)}


def t5():
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    return hf.T5EncoderModel(config), {"input_ids": ids()}


def whisper():
    config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=8, max_source_positions=10)
    return hf.WhisperModel(config), {"input_features": randn(2, 8, 20), "decoder_input_ids": ids()}


def bart():
    return hf.BartModel(hf.BartConfig(**SEQ2SEQ)), {"input_ids": ids(), "decoder_input_ids": ids()}


def bert():
    return hf.BertModel(hf.BertConfig(**TEXT, vocab_size=64)), {"input_ids": ids()}


def clip_text():
    return hf.CLIPTextModel(hf.CLIPTextConfig(**TEXT, vocab_size=64)), {"input_ids": ids()}


def vit():
    config = hf.ViTConfig(**TEXT, image_size=16, patch_size=4)
    return hf.ViTModel(config), {"pixel_values": randn(2, 3, 16, 16)}


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    return hf.ResNetModel(config), {"pixel_values": randn(2, 3, 32, 32)}


def swin():
    config = hf.SwinConfig(image_size=32, embed_dim=16, depths=[2], num_heads=[2], window_size=4)
    return hf.SwinModel(config), {"pixel_values": randn(1, 3, 32, 32)}


def _for_inference(build):
    def built():
        model, inputs = build()
        return model.eval(), inputs

    return built


MODELS = (tiny_vae, t5, whisper, bart, bert, clip_text, vit, resnet, swin)
UNRELATED = {build.__name__: _for_inference(build) for build in MODELS}
