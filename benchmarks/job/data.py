"""The model, the tokenizer and the tokens of a job: made up, and the same in every process."""

from __future__ import annotations

import random
import string
import zlib
from typing import Any

import peft
import tokenizers
import torch
import transformers
from torch import Tensor, nn

from benchmarks.job.batches import Batch, prompt_length
from benchmarks.job.jobs import RANK, Job
from benchmarks.models import MODELS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

_SPECIAL = {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
_TOKENS = range(len(_SPECIAL), len(_SPECIAL) + 256)
_CLASSIFIERS = {
    "bert": transformers.AutoModelForSequenceClassification,
    "vit": transformers.AutoModelForImageClassification,
}


def config(job: Job) -> Any:
    return MODELS[job.model].config(**job.changes, pad_token_id=0, eos_token_id=1)


def tokenizer() -> Any:
    """A token for each byte."""
    tokens = [*_SPECIAL.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)


def sequences(batches: list[Batch]) -> list[list[list[int]]]:
    """Few of the model's tokens occur, so there is something to learn and the loss can fall."""
    draw = random.Random(0)
    return [[draw.choices(_TOKENS, k=length) for length in batch] for batch in batches]


def preferences(batches: list[Batch]) -> list[dict[str, str]]:
    """DPO takes only text, and adds the end token to each answer."""
    draw, rows = random.Random(0), []
    for batch in batches:
        for chosen, rejected in zip(batch[::2], batch[1::2], strict=True):
            prompt = prompt_length(chosen, rejected)
            lengths = prompt, chosen - prompt - 1, rejected - prompt - 1
            texts = ["".join(draw.choices(string.ascii_letters, k=length)) for length in lengths]
            rows.append(dict(zip(["prompt", "chosen", "rejected"], texts, strict=True)))
    return rows


def model(job: Job) -> Any:
    settings = config(job)
    auto = _CLASSIFIERS.get(settings.model_type, transformers.AutoModelForCausalLM)
    with torch.device(DEVICE):
        built = auto.from_config(
            settings, dtype=torch.float32 if job.method == "full" else torch.bfloat16
        )
    if job.method == "QLoRA":
        _use_4bit_layers(built)
    draw_weights(built)
    if job.method == "full":
        return built
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=RANK,
        lora_alpha=2 * RANK,
        lora_dropout=job.dropout,
        target_modules="all-linear",
    )
    return draw_adapters(peft.get_peft_model(built, lora))


def _use_4bit_layers(model: Any) -> None:
    """As `from_pretrained` does, which would have to read 16 GB. Their weights are still empty."""
    from transformers.integrations import replace_with_bnb_linear

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    replace_with_bnb_linear(model, ["lm_head"], settings)
    model.is_loaded_in_4bit = True


@torch.no_grad()
def draw_weights(model: nn.Module) -> None:
    """Each depends on its name alone, however the model was built, and is exact in bf16."""
    for name, weight in list(model.named_parameters()):
        if weight.ndim == 1:
            weight.fill_(0 if name.endswith("bias") else 1)
        elif getattr(weight, "quant_type", None):
            layer = model.get_submodule(name.removesuffix(".weight"))
            layer.weight = type(weight)(
                _normal(name, layer.out_features, layer.in_features),
                requires_grad=False,
                compress_statistics=weight.compress_statistics,
                quant_type=weight.quant_type,
                module=layer,
            ).to(DEVICE)
        else:
            weight.copy_(_normal(name, *weight.shape))


@torch.no_grad()
def draw_adapters(model: nn.Module) -> nn.Module:
    """From PEFT's own distribution, which leaves `lora_B` at zero."""
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            bound, empty = weight.shape[1] ** -0.5, torch.empty(weight.shape, device=DEVICE)
            weight.copy_(empty.uniform_(-bound, bound, generator=_generator(name)))
    return model


def _normal(name: str, *shape: int) -> Tensor:
    empty = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
    return empty.normal_(std=0.02, generator=_generator(name))


def _generator(name: str) -> torch.Generator:
    return torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))
