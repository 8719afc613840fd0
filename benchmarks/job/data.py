"""The weights, the tokenizer and the tokens of a job: made up, and the same in every process."""

from __future__ import annotations

import random
import zlib
from typing import Any

import datasets
import tokenizers
import torch
import transformers
from torch import nn

from benchmarks.job.jobs import Job, Lengths
from benchmarks.models import MODELS

_SPECIAL = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
_BYTES = 256


def config(job: Job) -> Any:
    return MODELS[job.model].config(**job.changes, pad_token_id=0, eos_token_id=1)


def tokenizer() -> Any:
    """A token for each byte. The trainer asks it for nothing but its special tokens."""
    tokens = [*_SPECIAL.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)


def dataset(lengths: Lengths) -> datasets.Dataset:
    """Few of the model's tokens occur, so there is something to learn and the loss can fall."""
    draw, tokens = random.Random(0), range(len(_SPECIAL), len(_SPECIAL) + _BYTES)
    rows = [draw.choices(tokens, k=length) for batch in lengths for length in batch]
    return datasets.Dataset.from_dict({"input_ids": rows})


@torch.no_grad()
def draw_weights(model: nn.Module, device: str) -> None:
    """Each depends on its name alone, however the model was built, and is exact in bf16."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1)
        else:
            empty = torch.empty(weight.shape, dtype=torch.bfloat16, device=device)
            weight.copy_(empty.normal_(std=0.02, generator=_generator(name, device)))


@torch.no_grad()
def draw_adapters(model: nn.Module, device: str) -> None:
    """From PEFT's own distribution, which leaves `lora_B` at zero."""
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            bound, empty = weight.shape[1] ** -0.5, torch.empty(weight.shape, device=device)
            weight.copy_(empty.uniform_(-bound, bound, generator=_generator(name, device)))


def _generator(name: str, device: str) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
