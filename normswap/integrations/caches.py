"""The cache of keys and values that a decoder makes in training too, unless `use_cache` is off."""

from __future__ import annotations

import sys


def is_growing(cls: type) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and cls is caches.DynamicCache
