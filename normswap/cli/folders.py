"""Telling which library's model a folder holds."""

from __future__ import annotations

from pathlib import Path

from torch import nn

from normswap.cli import diffusers, models, peft
from normswap.cli.errors import UsageError


def load_on_meta(name: str, trust_remote_code: bool) -> nn.Module:
    """The architecture of a folder's model, adapter or pipeline, or of a model on the hub."""
    folder = Path(name)
    if peft.owns(folder):
        return peft.load(folder, trust_remote_code)
    if diffusers.owns(folder):
        return diffusers.load(folder, trust_remote_code)
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise UsageError(
            f"cannot read a model from {name!r}: the folder has no config.json, "
            f"{diffusers.INDEX} or {peft.CONFIG}."
        )
    return models.load(name, trust_remote_code, "meta")


def require_transformers_model(name: str, verb: str) -> None:
    if peft.owns(Path(name)):
        raise UsageError(
            f"cannot {verb} {name!r}: it is an adapter. Give its base model and --lora."
        )
    if diffusers.owns(Path(name)):
        raise UsageError(f"cannot {verb} {name!r}: normswap has no inputs for a diffusers model.")
