"""Tiny models of real families, built from their configs."""

import copy

import torch
import transformers

import normswap
from tests.support import DEVICE, randn, randomize

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 50,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 32}
_SEQ2SEQ = {
    "d_model": 64,
    **{key: _TEXT[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")},
    "decoder_start_token_id": 1,
    **{
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    },
    **{f"{side}_ffn_dim": 96 for side in ("encoder", "decoder")},
}
_IMAGE = {"image_size": 16, "patch_size": 4}

FAMILIES = {
    "llama": ("CausalLM", _DECODER),
    "mistral": ("CausalLM", _DECODER),
    "qwen3": ("CausalLM", _DECODER),
    "gemma2": ("CausalLM", _DECODER),
    "gemma3_text": ("CausalLM", _DECODER),
    "olmo2": ("CausalLM", _DECODER),
    "cohere": ("CausalLM", {**_DECODER, "use_qk_norm": True}),
    "gpt2": ("CausalLM", _TEXT),
    "bert": ("MaskedLM", _TEXT),
    "t5": ("Seq2SeqLM", {**_SEQ2SEQ, "d_ff": 96, "d_kv": 32, "num_layers": 2, "num_heads": 2}),
    "bart": ("Seq2SeqLM", _SEQ2SEQ),
    "whisper": ("SpeechSeq2Seq", {**_SEQ2SEQ, "num_mel_bins": 8, "max_source_positions": 16}),
    "vit": ("ImageClassification", {**_TEXT, **_IMAGE}),
    "convnext": (
        "ImageClassification",
        {"num_stages": 2, "hidden_sizes": [32, 64], "depths": [1, 1]},
    ),
}


def build(family, device=DEVICE, **overrides):
    """A model in eval mode, so that dropout is off."""
    head, options = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **{**options, **overrides})
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return randomize(model).to(device).eval()


def pair(family, **overrides):
    stock = build(family, **overrides)
    return copy.deepcopy(stock), stock


def batch(family, dtype=torch.float32, length=8):
    head, ids = FAMILIES[family][0], torch.randint(3, 50, (2, length), device=DEVICE)
    if head == "ImageClassification":
        return {"pixel_values": randn(2, 3, 16, 16, dtype=dtype), "labels": ids[:, 0] % 2}
    if head == "SpeechSeq2Seq":
        return {"input_features": randn(2, 8, 32, dtype=dtype), "labels": ids}
    return {"input_ids": ids, "labels": ids}


def step(model, inputs, autocast=False):
    """The loss and every gradient."""
    model.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(patched, stock, inputs):
    """In fp32."""
    torch.testing.assert_close(step(patched, inputs), step(stock, inputs), rtol=1e-4, atol=1e-5)


def backends(model):
    return {entry.backend for entry in normswap.report(model).swapped}
