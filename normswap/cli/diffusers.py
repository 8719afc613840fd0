"""Building the models of a diffusers folder from their configs, on the meta device."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normswap.cli import models
from normswap.cli.errors import UsageError, explain, explaining, require

INDEX = "model_index.json"
"""What marks a pipeline's folder. A single model's has a config.json, as in transformers."""


def owns(folder: Path) -> bool:
    if _is_pipeline(folder):
        return True
    config = _read(folder / "config.json") if (folder / "config.json").is_file() else {}
    return "_class_name" in config and "model_type" not in config


def load(folder: Path, trust_remote_code: bool) -> nn.Module:
    """A model, or a pipeline's models by their names."""
    diffusers = require("diffusers", f"reading {str(folder)!r}")
    if not _is_pipeline(folder):
        return _load_model(folder, diffusers)
    components = nn.ModuleDict()
    for name, entry in _read(folder / INDEX).items():
        match entry:
            case [str(library), str(class_name), *_]:
                cls = _component_class(library, class_name, diffusers)
                has_config = (folder / name / "config.json").is_file()
                if issubclass(cls, nn.Module) if isinstance(cls, type) else has_config:
                    components[name] = _load_component(folder / name, cls, trust_remote_code)
    if not components:
        raise UsageError(f"cannot read {str(folder)!r}: its {INDEX} names no model.")
    return components


def _is_pipeline(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def _component_class(library: str, name: str, diffusers: Any) -> Any:
    """`library` is a package, a module of `diffusers.pipelines`, or a file of the folder's own."""
    import transformers

    known = {"diffusers": diffusers, "transformers": transformers}
    try:
        return getattr(known.get(library) or getattr(diffusers.pipelines, library), name)
    except (AttributeError, ImportError, RuntimeError):
        return None


def _load_component(folder: Path, cls: Any, trust_remote_code: bool) -> nn.Module:
    if owns(folder):
        return load(folder, trust_remote_code)
    if not folder.is_dir():
        raise UsageError(f"cannot read the pipeline's {folder.name}: {str(folder)!r} is missing.")
    if cls is None or not hasattr(cls, "config_class"):
        return models.load(str(folder), trust_remote_code, "meta")
    config = models.load_config(str(folder), trust_remote_code)
    what = f"cannot build a model from the config of {str(folder)!r}"
    with explaining(what), torch.device("meta"):
        # A text encoder may be saved with the config of the whole model that it is a part of.
        is_own = isinstance(config, cls.config_class)
        return cls(config if is_own else cls.config_class.from_pretrained(folder))


def _load_model(folder: Path, diffusers: Any) -> nn.Module:
    config = _read(folder / "config.json")
    what = f"cannot build a model from the config of {str(folder)!r}"
    cls = getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        name, version = config["_class_name"], diffusers.__version__
        raise UsageError(f"{what}: diffusers {version} has no model class named {name}.")
    with explaining(what), torch.device("meta"):
        return cls.from_config(config)  # type: ignore[attr-defined]


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise explain(f"cannot read {str(path)!r}", error) from None
    if not isinstance(content, dict):
        raise UsageError(f"cannot read {str(path)!r}: it holds no JSON object.")
    return content
