"""Adding PEFT's adapters to a model: those of an adapter folder, or fresh ones for a benchmark."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import nn

from normswap.cli import models
from normswap.cli.errors import UsageError, explain, explaining, require

CONFIG = "adapter_config.json"
RANK = 16


def owns(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def load(folder: Path, trust_remote_code: bool) -> nn.Module:
    """The base model with the folder's adapters, on the meta device."""
    peft, name = require("peft", f"reading {str(folder)!r}"), str(folder)
    with explaining(f"cannot read {str(folder / CONFIG)!r}"):
        config = peft.PeftConfig.from_pretrained(name)
    base = name if (folder / "config.json").is_file() else config.base_model_name_or_path
    if not base:
        raise UsageError(f"cannot read {name!r}: its {CONFIG} names no base model.")
    try:
        model = models.load(base, trust_remote_code, "meta")
    except UsageError as error:
        raise UsageError(f"{error} (It is the base model of the adapter in {name!r}.)") from None
    if config.is_prompt_learning:
        # It adds inputs, and changes no layer.
        return model
    # A task needs a head, which the base model's config may not name.
    config.task_type = None
    # Some initialisations decompose the base weights, which hold no data here.
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True
    with explaining(f"cannot add the adapter in {name!r} to {base!r}"), torch.device("meta"):
        return peft.get_peft_model(model, config).get_base_model()


def add_lora(model: nn.Module, in_fp32: bool, dropout: float = 0.0) -> nn.Module:
    """Freezes `model`, and gives each linear layer but the head an adapter."""
    peft = require("peft", "--lora")
    config = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, lora_dropout=dropout, target_modules="all-linear"
    )
    try:
        return peft.get_peft_model(model, config, autocast_adapter_dtype=in_fp32).get_base_model()
    except ValueError as error:
        raise explain("cannot add LoRA adapters to this model", error) from None
