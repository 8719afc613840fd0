"""A job's model as a user of Unsloth loads it: at its defaults, but in 4 bits only for QLoRA."""

from __future__ import annotations

import json
import math
import struct
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import data
from benchmarks.job.jobs import RANK, Job


def load(job: Job, folder: Path) -> tuple[Any, Any]:
    """The model and its tokenizer. Unsloth takes a model from a folder only, so this writes one."""
    from unsloth import FastLanguageModel

    write_zeros(job, folder)
    options = {
        "LoRA": {"load_in_16bit": True},
        "QLoRA": {},
        # Without the second, it trains bf16 weights, where the others train fp32 ones.
        "full": {"full_finetuning": True, "float32_mixed_precision": True},
    }
    model, tokenizer = FastLanguageModel.from_pretrained(
        str(folder),
        max_seq_length=job.packed or job.longest,
        dtype=torch.bfloat16,
        load_in_4bit=job.method == "QLoRA",
        **options[job.method],
    )
    data.draw_weights(model)
    if job.method != "full":
        model = FastLanguageModel.get_peft_model(
            model, r=RANK, lora_alpha=2 * RANK, lora_dropout=job.dropout
        )
        data.draw_adapters(model)
    return model, tokenizer


def write_zeros(job: Job, folder: Path) -> None:
    """A checkpoint of zeros. Its file is sparse, so the 8B's 16 GB take no time and no disk."""
    config = data.config(job)
    config.architectures = [f"{config.model_type.capitalize()}ForCausalLM"]
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    data.tokenizer().save_pretrained(folder)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name, shape in _shapes(config).items():
        start, size = size, size + torch.bfloat16.itemsize * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)


def _shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Spelled out, because Unsloth has replaced the classes that a meta model would be built of."""
    width, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    block = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    if config.model_type == "qwen3":
        block |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    shapes = {"model.embed_tokens": (config.vocab_size, width), "model.norm": (width,)}
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    if not config.tie_word_embeddings:
        shapes["lm_head"] = (config.vocab_size, width)
    return shapes
