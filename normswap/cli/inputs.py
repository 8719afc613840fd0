"""Making up a batch for a model of transformers."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor

from normswap.cli.errors import UsageError


def example_inputs(model: Any, batch_size: int, length: int) -> dict[str, Tensor]:
    """Random values for the model's main input, and labels if it predicts tokens."""
    config, like = model.config, next(model.parameters())
    accepted = inspect.signature(model.forward).parameters
    text = config.get_text_config()

    def tokens() -> Tensor:
        limits = [
            getattr(text, f"max_{kind}", None)
            for kind in ("target_positions", "position_embeddings")
        ]
        if length > (limit := next(filter(None, limits), length)):
            raise UsageError(f"--length is {length}, but the model takes at most {limit}.")
        return torch.randint(3, text.vocab_size, (batch_size, length), device=like.device)

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch_size, *shape, device=like.device, dtype=like.dtype)

    name = model.main_input_name
    if name == "input_ids":
        inputs = {name: tokens()}
    elif name == "pixel_values":
        size = getattr(config, "image_size", 224)
        sizes = (size, size) if isinstance(size, int) else size
        inputs = {name: noise(getattr(config, "num_channels", 3), *sizes)}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {name: noise(config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise UsageError(f"cannot make up a value for the model's input `{name}`.")

    if "labels" in accepted and model.get_output_embeddings() is not None:
        inputs["labels"] = tokens()
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens()
    if "use_cache" in accepted:
        inputs["use_cache"] = False  # type: ignore[assignment]
    return inputs
