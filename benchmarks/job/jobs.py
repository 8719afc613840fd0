"""The jobs and the peers. This imports no library, because Unsloth must be the first."""

from __future__ import annotations

import math
import random
from typing import Any, NamedTuple

PEERS = ("stock", "Liger", "compiled", "Unsloth", "ours")
EXTRA_PEERS = ("recompute", "replay", "before")
"""normswap with each of these two options, and the earlier commit of `benchmarks.baseline`."""

ACCUMULATION = 2
RANK = 16
_SIGMA = 0.6

Lengths = list[list[int]]
"""The length of each sequence of each micro-batch."""


class Job(NamedTuple):
    """`model` is a key of `benchmarks.models.MODELS`, whose config `changes` overrides.

    `gib` is a generous bound on one peer's GPU memory. It decides how many warm up at once.
    """

    label: str
    model: str
    changes: dict[str, Any]
    batch_size: int
    gib: int
    lora: bool = True
    dropout: float = 0.05
    padded: bool = True
    steps: int = 5
    shortest: int = 16
    median: int = 250
    longest: int = 1024

    def lengths(self) -> tuple[Lengths, Lengths]:
        """Those of the steps that warm up, and those of the steps that are timed.

        A padded job soon has met its few shapes, so it warms up on the timed ones. An unpadded
        job keeps meeting new shapes, so none of its shapes comes twice.
        """
        draw, count = random.Random(0), self.steps * ACCUMULATION
        batches: Lengths = []
        while len(batches) < 2 * count:
            drawn = [
                draw.lognormvariate(math.log(self.median), _SIGMA) for _ in range(self.batch_size)
            ]
            batch = [min(max(round(length), self.shortest), self.longest) for length in drawn]
            if self.padded or max(batch) not in map(max, batches):
                batches.append(batch)
        timed = batches[:count]
        return timed if self.padded else batches[count:], timed

    def shallow(self) -> Job:
        """Compiles what the whole model's blocks need, in a fraction of the memory."""
        return self._replace(changes=self.changes | {"num_hidden_layers": 2, "vocab_size": 1024})

    def tiny(self) -> Job:
        """Small enough for a CPU."""
        sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        changes = self.changes | sizes | heads | {"num_hidden_layers": 3, "vocab_size": 1536}
        return self._replace(changes=changes, gib=1, steps=1, shortest=4, median=12, longest=32)


_8B = {"num_hidden_layers": 36, "tie_word_embeddings": False}
_1_7B = {"hidden_size": 2048, "intermediate_size": 6144}
JOBS = [
    Job("8B, LoRA, batch 8", "8B", _8B, 8, gib=30),
    Job("8B, LoRA, batch 2, unpadded", "8B", _8B, 2, gib=24, dropout=0.0, padded=False),
    Job("1.7B, LoRA, batch 4", "Qwen3-0.6B", _1_7B, 4, gib=12),
    Job("0.6B, full, batch 8", "Qwen3-0.6B", {}, 8, gib=20, lora=False),
]
