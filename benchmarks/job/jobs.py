"""The jobs and the peers. This imports no library, because Unsloth must be the first."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

OPTIONS: dict[str, dict[str, bool]] = {
    "padded": {"unpad": False, "replay": False},
    "unpadded": {"replay": False},
    "normswap": {},
}
"""The peers that are this commit of normswap, and their arguments to `NormSwap`."""

PUBLISHED = ("stock", "Liger", "compiled", "Unsloth", *OPTIONS)
PEERS = (*PUBLISHED, "before")
"""The last is the earlier commit of `benchmarks.baseline`."""

RANK = 16
STEPS_A_TURN = 10
"""In a job that is timed from its start."""


class Job(NamedTuple):
    """One finetune.

    Attributes:
        model: a key of `benchmarks.models.MODELS`, whose config `changes` overrides.
        batch_size: sequences in a micro-batch; pairs in DPO, and rows when packed.
        gib: a bound on one peer's GPU memory without graphs. It decides how many run side by side.
        dropout: LoRA's.
        multiple: what a batch's length is padded to a multiple of.
        packed: the length of a packed row, or 0.
        noisy: whether a step's loss depends much on dropout's masks, or on rounding.
        lead_in: how many steps on random batches the warm-up begins with.
        turns: how many stretches are timed.
        from_start: whether they are the whole job, with no warm-up.
    """

    label: str
    model: str
    changes: dict[str, Any]
    batch_size: int
    gib: int
    trainer: Literal["SFT", "DPO", "Lightning"] = "SFT"
    method: Literal["full", "LoRA", "QLoRA"] = "LoRA"
    dropout: float = 0.05
    multiple: int = 128
    packed: int = 0
    noisy: bool = False
    shortest: int = 16
    median: int = 250
    longest: int = 1024
    lead_in: int = 2
    turns: int = 8
    from_start: bool = False

    @property
    def accumulation(self) -> int:
        return 1 if self.trainer == "Lightning" else 2

    @property
    def turn(self) -> int:
        """How many micro-batches a timed stretch has."""
        if self.from_start:
            return STEPS_A_TURN * self.accumulation
        return 5 if self.trainer == "Lightning" else self.accumulation

    def gib_of(self, peer: str) -> int:
        """Replay wants room for a second set of activations, or it puts its captures off."""
        if peer != "normswap":
            return self.gib
        return self.gib + (self.gib if self.trainer == "Lightning" else 6)

    def admits(self, peer: str) -> bool:
        if self.trainer == "Lightning":
            return peer not in ("Liger", "Unsloth")
        # DPO turns checkpointing on anew in each micro-batch, which undoes the compiling inside it.
        return (self.trainer, peer) != ("DPO", "compiled")

    def shallow(self) -> Job:
        """Compiles what the whole model's blocks need, in a fraction of the memory."""
        return self._replace(changes=self.changes | {"num_hidden_layers": 2, "vocab_size": 1024})

    def tiny(self) -> Job:
        """Small enough for a CPU."""
        sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 1536}
        counts = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 3}
        job = self._replace(
            changes=self.changes | sizes | counts,
            batch_size=min(self.batch_size, 3),
            gib=1,
            multiple=min(self.multiple, 16),
            packed=min(self.packed, 64),
            turns=2,
        )
        is_images = self.shortest == self.longest
        return job if is_images else job._replace(shortest=4, median=16, longest=64)


_8B = {"num_hidden_layers": 36, "tie_word_embeddings": False}
_1_7B = {"hidden_size": 2048, "intermediate_size": 6144}
_360M = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5}
_CLASSES = {"num_labels": 100}

_DPO: dict[str, Any] = {"trainer": "DPO", "dropout": 0.0, "noisy": True}
_LIGHTNING: dict[str, Any] = {"trainer": "Lightning", "method": "full", "multiple": 8}
_BERT = _LIGHTNING | {"shortest": 8, "median": 60, "longest": 256, "noisy": True}
_VIT = _LIGHTNING | {"shortest": 197, "median": 197, "longest": 197}

JOBS = [
    Job("8B, LoRA, batch 8", "8B", _8B, 8, gib=24),
    Job("8B, LoRA, batch 2, unpadded", "8B", _8B, 2, gib=18, dropout=0.0, multiple=1),
    Job("8B, QLoRA, batch 4", "8B", _8B, 4, gib=17, method="QLoRA"),
    Job("1.7B, LoRA, batch 4", "Qwen3-0.6B", _1_7B, 4, gib=6),
    Job("0.6B, full, batch 8", "Qwen3-0.6B", {}, 8, gib=13, method="full"),
    Job("1B, LoRA, batch 1", "Llama-1B", {}, 1, gib=4, multiple=1),
    Job("1B, LoRA, DPO, 4 pairs", "Llama-1B", {}, 4, gib=8, **_DPO),
    Job("1B, LoRA, packed, 8×2048", "Llama-1B", {}, 8, gib=13, packed=2048),
    Job("Lightning: BERT-base", "BERT-base", _CLASSES, 32, gib=7, **_BERT),
    Job("Lightning: ViT-B", "ViT-B", _CLASSES, 32, gib=5, **_VIT),
    Job("Lightning: SmolLM2-360M", "SmolLM2-135M small", _360M, 8, gib=34, **_LIGHTNING),
]
