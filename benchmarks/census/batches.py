"""Guessing a batch for any model of transformers, going by the usual names of its arguments."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from normswap.cli.inputs import example_inputs

ROWS, LENGTH, FRAMES, SAMPLES = 2, 8, 64, 8000

Batch = dict[str, Tensor]


def guess_batches(model: Any) -> Iterator[Batch]:
    """The fullest first. The model may refuse any of them."""
    accepted = list(inspect.signature(model.forward).parameters)
    main: Batch = {}
    with contextlib.suppress(Exception):
        main = example_inputs(model, ROWS, LENGTH)
    tokens = {
        name: torch.randint(3, 100, (ROWS, LENGTH))
        for name in ("input_ids", "decoder_input_ids")
        if name in accepted and "labels" not in main
    }
    for other in (*_images(model.config, accepted), *_sounds(model.config, accepted)):
        yield tokens | main | other
    if main:
        yield main


def _images(config: Any, accepted: list[str]) -> Iterator[Batch]:
    vision = getattr(config, "vision_config", None) or config
    grids = [name for name in accepted[:2] if name.endswith("grid_thw")]
    if grids and isinstance(patch := getattr(vision, "patch_size", None), int):
        width = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        yield {accepted[0]: torch.randn(32, width), grids[0]: torch.tensor([[1, 4, 4]] * 2)}
    if "pixel_values" in accepted:
        size = getattr(vision, "image_size", None) or 64
        sizes = (size, size) if isinstance(size, int) else size
        yield {"pixel_values": torch.randn(ROWS, getattr(vision, "num_channels", 3), *sizes)}


def _sounds(config: Any, accepted: list[str]) -> Iterator[Batch]:
    if "input_values" in accepted:
        for shape in ((ROWS, SAMPLES), (ROWS, 1, SAMPLES)):
            yield {"input_values": torch.randn(shape)}
    if "input_features" in accepted[:1]:
        bins = getattr(getattr(config, "encoder_config", config), "num_mel_bins", 80)
        for shape in ((ROWS, FRAMES, bins), (ROWS, bins, FRAMES)):
            yield {"input_features": torch.randn(shape)}
