"""The code that transformers runs between a rotary embedding and SDPA."""

from __future__ import annotations

import os
from typing import Any

HOME = "transformers."
SDPA_HOME = "transformers.integrations.sdpa_attention"
"""That of its wrapper around SDPA, which has no side effect but a warning."""
ATTRIBUTES = ("num_key_value_groups", "is_causal")
"""What the wrapper may read from the attention module."""

PASSIVE_PROPERTY = "_attn_implementation"
PASSIVE_METHODS = ("update", "get_interface")
"""A cache's and the attention registry's. They write only to their own state."""


def globals_of(wrapper: Any) -> tuple[object, ...]:
    """The helpers and the settings that it reads."""
    named = map(wrapper.__globals__.get, wrapper.__code__.co_names)
    return *named, os.environ.get("TRANSFORMERS_SDPA_FORCE_GQA")
