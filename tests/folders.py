"""Tiny models saved as folders, for code that loads them by `from_pretrained` with no network."""

import string

import huggingface_hub.constants
import pytest
import tokenizers
import torch
import transformers

from tests.models import build

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
"""Like SmolLM2's, it does not mark the assistant's turns."""


@pytest.fixture
def offline(monkeypatch):
    """For this process and its children: no downloads, no Hub kernels and no telemetry."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("USE_HUB_KERNELS", "0")


def tokenizer(**options):
    """One token for each letter, digit and a few marks: 50 in all, as in `tests.models`."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", *string.ascii_lowercase, *string.digits]
    tokens += " \n.,:?!-()"
    vocabulary = {token: number for number, token in enumerate(tokens)}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    letters.normalizer = tokenizers.normalizers.Lowercase()
    letters.decoder = tokenizers.decoders.Fuse()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), tokens, strict=False))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special, **options)


def save_model(folder, family="qwen3", **overrides):
    """A model of `tests.models` with one block, and a tokenizer with a chat template."""
    torch.manual_seed(0)
    build(family, device="cpu", **{"num_hidden_layers": 1, **overrides}).save_pretrained(folder)
    tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return str(folder)


TINY_UNET = {
    "sample_size": 8,
    "block_out_channels": (16, 32),
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "cross_attention_dim": 32,
}
TINY_VAE = {
    "block_out_channels": (8, 8),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "norm_num_groups": 2,
}


def save_pipeline(folder, unet=TINY_UNET, vae=TINY_VAE):
    """A Stable Diffusion pipeline with random weights, from the arguments of its two models."""
    import diffusers

    torch.manual_seed(0)
    denoiser = diffusers.UNet2DConditionModel(**unet)
    text = transformers.CLIPTextConfig(
        vocab_size=50,
        hidden_size=denoiser.config.cross_attention_dim,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    diffusers.StableDiffusionPipeline(
        unet=denoiser,
        vae=diffusers.AutoencoderKL(**vae),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=tokenizer(model_max_length=8),
        scheduler=diffusers.DDPMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return str(folder)
