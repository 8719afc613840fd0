"""The time of the matmuls that a batch's real tokens need, with no padding or recomputation."""

from __future__ import annotations

from typing import Any

from benchmarks.job.batches import Batch, prompt_length
from benchmarks.job.jobs import RANK, Job

FLOPS_A_SECOND = 700e12


def flops(job: Job, config: Any, batch: Batch) -> float:
    """Of the blocks and a language model's head. A classifier's ends are under 1%, and left out."""
    is_decoder = config.model_type not in ("bert", "vit")
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim if is_decoder else width
    keys = config.num_key_value_heads * config.head_dim if is_decoder else width
    linears = [(width, queries)] * 2 + [(width, keys)] * 2 + [(width, inner)] * (2 + is_decoder)
    predicted = sum(batch) if is_decoder else 0
    if job.trainer == "DPO":
        predicted -= 2 * sum(map(prompt_length, batch[::2], batch[1::2]))

    # The multiply-adds of one forward.
    tokens = config.num_hidden_layers * sum(batch)
    weights = tokens * sum(rows * columns for rows, columns in linears)
    weights += predicted * width * config.vocab_size if is_decoder else 0
    adapters = tokens * RANK * sum(map(sum, linears)) if job.method != "full" else 0
    pairs = sum(length**2 for length in batch) / (2 if is_decoder else 1)
    attention = config.num_hidden_layers * pairs * 2 * queries

    # A backward repeats a matmul once for each operand that needs a gradient.
    training = (3 if job.method == "full" else 2) * weights + 3 * (adapters + attention)
    reference = weights + attention if job.trainer == "DPO" else 0
    return 2 * (training + reference)
