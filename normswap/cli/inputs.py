"""Making up a batch for a model of transformers."""

from __future__ import annotations

import inspect
import random
from typing import Any

import torch
from torch import Tensor

from normswap.cli.errors import UsageError

VARIED_BATCHES = 8
_NO_LABEL = -100
_TOKENS = ("input_ids", "labels", "decoder_input_ids")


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


def loss(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The model's own, or else the mean square of its first output. Neither reads padding."""
    output, mask = model(**inputs), inputs.get("attention_mask")
    if "labels" in inputs:
        return output.loss
    squares = output[0].float().square()
    if mask is None or squares.shape[:2] != mask.shape:
        return squares.mean()
    return (squares.reshape(*mask.shape, -1).mean(-1) * mask).sum() / mask.sum()


def has_tokens(inputs: dict[str, Tensor]) -> bool:
    return any(name in inputs for name in _TOKENS)


def varied_batches(
    model: Any, batch_size: int, shortest: int, longest: int
) -> list[dict[str, Tensor]]:
    """Batches of sequences of random lengths, each padded on the right to its longest.

    The first holds a sequence of the greatest length, which decides the peak of memory.
    """
    draw = random.Random(0)
    lengths = [
        [draw.randint(shortest, longest) for _ in range(batch_size)] for _ in range(VARIED_BATCHES)
    ]
    lengths[0][0] = longest
    return [padded_batch(model, batch) for batch in lengths]


def padded_batch(model: Any, lengths: list[int]) -> dict[str, Tensor]:
    inputs = example_inputs(model, len(lengths), max(lengths))
    if not has_tokens(inputs):
        raise UsageError(
            f"--min-length varies the number of tokens, but the model's input is "
            f"`{model.main_input_name}`."
        )
    is_token = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    is_token = is_token.to(inputs[model.main_input_name].device)
    if "input_ids" in inputs and "attention_mask" in inspect.signature(model.forward).parameters:
        inputs["attention_mask"] = is_token.long()
    if "labels" in inputs:
        inputs["labels"] = inputs["labels"].masked_fill(~is_token, _NO_LABEL)
    return inputs
