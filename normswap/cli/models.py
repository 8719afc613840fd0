"""Building a model of transformers from a hub name or a folder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from normswap.cli.errors import UsageError, explaining, require

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _is_hub_name(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def load_config(name: str, trust_remote_code: bool) -> PreTrainedConfig:
    import transformers

    if not Path(name).exists() and not _is_hub_name(name):
        raise UsageError(f"cannot read a config from {name!r}: there is no such folder.")
    if Path(name).is_dir() and not Path(name, "config.json").is_file():
        raise UsageError(f"cannot read a config from {name!r}: the folder has no config.json.")
    with explaining(f"cannot read a config from {name!r}"):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def model_factory(config: PreTrainedConfig, trust_remote_code: bool = False) -> Any:
    """The class that the config was saved from, or else the most fitting `Auto` class."""
    import transformers

    remote = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    if trust_remote_code and remote:
        return getattr(transformers, remote[-1])
    for name in getattr(config, "architectures", None) or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for auto in (transformers.AutoModel, transformers.AutoModelForCausalLM):
        if type(config) in auto._model_mapping:
            return auto
    # The parts of a composite model have a config but no `Auto` entry.
    package = __import__(type(config).__module__.rpartition(".")[0], fromlist=["_"])
    for name in sorted(dir(package), key=len):
        # Looking up a submodule or a processor imports it, which may need another package.
        if name[0].isupper() and not any(part in name for part in ("Config", "PreTrained", "Proc")):
            if getattr(getattr(package, name), "config_class", None) is type(config):
                return getattr(package, name)
    return transformers.AutoModel


def build(config: PreTrainedConfig, trust_remote_code: bool = False) -> nn.Module:
    """The model with random weights, on the default device."""
    factory = model_factory(config, trust_remote_code)
    if hasattr(factory, "from_config"):
        return factory.from_config(config, trust_remote_code=trust_remote_code)
    return factory(config)


def build_on_meta(config: PreTrainedConfig, trust_remote_code: bool = False) -> nn.Module:
    with torch.device("meta"):
        return build(config, trust_remote_code)


def load(name: str, trust_remote_code: bool, device: str) -> nn.Module:
    """The named model's architecture, with random weights. Only its config is read."""
    config = load_config(name, trust_remote_code)
    with explaining(f"cannot build a model from the config of {name!r}"), torch.device(device):
        return build(config, trust_remote_code)


def load_without_weights(name: str, trust_remote_code: bool) -> nn.Module:
    """Its parameters are on the meta device, and its buffers have their values."""
    with require("accelerate", "building a model without its weights").init_empty_weights(False):
        model: Any = load(name, trust_remote_code, "cpu")
    model.tie_weights()
    return model


def replace_weights(
    model: nn.Module, make: Callable[[nn.Module, nn.Parameter], nn.Parameter]
) -> None:
    """Tied weights stay tied."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in made:
                made[weight] = make(module, weight)
            setattr(module, name, made[weight])


def noise(shape: Sequence[Any], dtype: torch.dtype, device: str) -> torch.Tensor:
    """A random weight. A vector may be a norm's gain, so it lies around one."""
    return torch.empty(shape, dtype=dtype, device=device).normal_(float(len(shape) < 2), 0.02)
