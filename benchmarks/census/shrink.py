"""Small versions of transformers' default configs, going by the usual names of their sizes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import transformers

_DEPTH = {
    r"^(num|n)_(?!feat_extract)(\w+_)?layers?$|^(en|de)coder_layers$|^depth$": 4,
    r"^depths$|^num_blocks$": 2,
}
_COUNTS = {
    r"^(n|num|moe_num)_(local_|routed_)?experts$": 4,
    r"^num_experts_per_tok(en)?$|^moe_(top)?k$|^top_k_experts$": 2,
    r"^n_group$|^topk_group$|^first_k_dense_replace$|^n_shared_experts$": 1,
    r"vocab_size": 256,
    r"_token_(id|index)$": 2,
    r"^(mamba_)?chunk_size$": 8,
}
_HIDDEN = r"^(\w+_)?(hidden|embedding)_size$|^d_model$|^n_embd$|^(emb|embed|hidden)_dim$|^dim$"
_WIDTH = {
    r"intermediate_(size|dim)|^d_ff$|ffn_(dim|hidden_size)$|^n_inner$|^mlp_dim$": 96,
    r"(^n|^num|_attention|_key_value|_kv)_heads?$": 2,
    r"_lora_rank$|^conv_dim$": 32,
    r"^image_size$": 64,
}
_NARROW = {_HIDDEN: 64, r"^head_dim$|^d_kv$": 32, r"^rotary_dim$": 16}
_ATTEMPTS = (
    _DEPTH | _COUNTS | _WIDTH | _NARROW,
    # Some rotations split a head of the usual size into fixed sections.
    _DEPTH | _COUNTS | _WIDTH | {_HIDDEN: 256},
    _COUNTS | _WIDTH | _NARROW,
    _DEPTH | _COUNTS,
)


def small_configs(cls: Any) -> Iterator[Any]:
    """From the smallest on, with ever fewer sizes changed. Any of them may be inconsistent."""
    for sizes in _ATTEMPTS:
        for fills in (False, True):
            try:
                yield cls(**_arguments(cls(), sizes, fills))
            except Exception:
                continue


def _arguments(config: Any, sizes: dict[str, int], fills: bool) -> dict[str, Any]:
    """`fills`: a size that the config leaves open is set too."""
    arguments = {}
    for name, value in vars(config).items():
        limits = [size for pattern, size in sizes.items() if re.search(pattern, name)]
        if isinstance(value, transformers.PretrainedConfig):
            arguments[name] = type(value)(**_arguments(value, sizes, fills))
        elif limits and (type(value) is int or (value is None and fills)):
            arguments[name] = min(limits if value is None else [value, *limits])
        elif limits and isinstance(value, list | tuple) and all(type(v) is int for v in value):
            arguments[name] = [min(v, *limits) for v in value]
    return arguments
