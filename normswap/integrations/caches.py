"""The cache of keys and values that a decoder makes in training too, unless `use_cache` is off."""

from __future__ import annotations

import functools
import sys

import torch

from normswap.torch_internals import without_modes


def is_growing(cls: type) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and cls is caches.DynamicCache


@functools.cache
def promotes_values(cls: type) -> bool:
    """Whether it widens values to their keys' dtype, as a growing one does in older releases."""
    if not is_growing(cls):
        return False
    with without_modes():
        keys = torch.zeros(1, 1, 1, 1, dtype=torch.float64, device="cpu")
        return cls().update(keys, keys.float(), 0)[1].dtype is keys.dtype
