"""Hugging Face's libraries ask at run time which packages are installed."""

from __future__ import annotations

from types import FunctionType


def is_query(function: FunctionType) -> bool:
    """Whether this is such a question, whose answer stays the same while the process lives."""
    library = function.__globals__.get("__name__", "").partition(".")[0]
    name = function.__name__
    is_named_so = name.startswith("is_") and name.endswith("_available")
    return (
        library in ("transformers", "diffusers")
        and is_named_so
        and not function.__code__.co_argcount
    )
