"""sentence-transformers calls its backbone's `forward` directly, past the hooks."""

from __future__ import annotations

from torch import nn

from normswap.torch_internals import children_of


def backbone_of(module: nn.Module) -> nn.Module | None:
    is_theirs = any(c.__module__.startswith("sentence_transformers.") for c in type(module).__mro__)
    return children_of(module).get("model") if is_theirs else None
