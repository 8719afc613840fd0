"""Giving a model that was built from a config the Hub kernels that `from_pretrained` would."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from normswap.cli.errors import first_lines
from normswap.integrations.hub_kernels import still_wants


class Status(NamedTuple):
    """How many of the stock model's layers run a Hub kernel, and that in a sentence."""

    layers: int
    note: str


def turn_on(variants: Sequence[Any]) -> Status:
    """In all of `variants` or in none. They are on their device and in training mode."""
    try:
        if not _are_on_by_default():
            return Status(0, "Stock has no Hub kernels: `from_pretrained` uses none here.")
        for model in variants:
            model.set_use_kernels(True)
    except Exception as error:
        for model in variants:
            _turn_off(model)
        return Status(
            0,
            "Stock has no Hub kernels, although `from_pretrained` may use them: they did not load "
            f"({first_lines(error)}).",
        )
    if layers := sum(map(still_wants, variants[0].modules())):
        return Status(
            layers, f"Stock runs Hub kernels in {layers} layers, as `from_pretrained` would."
        )
    return Status(0, "Stock has no Hub kernels: none is mapped to this model on this device.")


def _turn_off(model: Any) -> None:
    """Some layers may have got their kernel before another's failed to load."""
    with contextlib.suppress(Exception):
        model.reset_kernels()
    for layer in filter(still_wants, model.modules()):
        vars(layer).pop("forward", None)


def _are_on_by_default() -> bool:
    """That depends on transformers' version, the environment and what is installed, so ask it."""
    import transformers

    class Empty(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config: object) -> None:
            super().__init__(config)
            self.weight = nn.Parameter(torch.zeros(1))
            self.post_init()

    config, state = transformers.PretrainedConfig(), {"weight": torch.zeros(1)}
    # Its progress bar would look as if weights were read.
    with contextlib.redirect_stderr(io.StringIO()):
        model = Empty.from_pretrained(None, config=config, state_dict=state)
    return bool(getattr(model, "use_kernels", False))
