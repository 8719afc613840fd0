"""A job in TRL's `SFTTrainer` or `DPOTrainer`, set up as each peer's users do."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import transformers
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from benchmarks.job import data, unsloth
from benchmarks.job.batches import Batch
from benchmarks.job.jobs import Job
from normswap.cli import timing

_TRL_DEFAULTS = {
    "bf16": True,
    "gradient_checkpointing": True,
    "max_grad_norm": 1.0,
    "optim": "adamw_torch_fused",
    "seed": 42,
    "warmup_steps": 0,
    "weight_decay": 0.0,
}
"""Spelled out, because Unsloth changes several, and the losses could then not be compared."""


class Run(transformers.TrainerCallback):
    """Goes through `batches` once, in order. Packing deals their sequences out anew."""

    def __init__(
        self, job: Job, peer: str, batches: list[Batch], callbacks: list[Any], folder: Path
    ) -> None:
        self.peer, self.batches = peer, batches
        self.losses: list[float] = []
        self.gradient_norms: list[float] = []
        self.trainer = _trainer(job, peer, batches, [*callbacks, self], folder)
        self.model = self.trainer.model
        self.padding_free = bool(self.trainer.args.padding_free)
        if job.packed:
            rows, size = list(self.trainer.train_dataset["seq_lengths"]), job.batch_size
            self.batches = [
                list(itertools.chain(*rows[start : start + size]))
                for start in range(0, size * len(batches), size)
            ]

    def train(self, after_step: Callable[[], None]) -> None:
        self.after_step = after_step
        self.trainer.train()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """Not earlier: `train` turns checkpointing on, which undoes the compiling inside it."""
        if self.peer == "compiled":
            timing.compile_blocks(self.model)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        """Logging is the last thing in a step. The summary of the whole run has no "loss"."""
        if "loss" in logs:
            self.losses.append(float(logs["loss"]))
            self.gradient_norms.append(float(logs["grad_norm"]))
            self.after_step()


def _trainer(job: Job, peer: str, batches: list[Batch], callbacks: list[Any], folder: Path) -> Any:
    settings = _TRL_DEFAULTS | {
        "output_dir": str(folder),
        "per_device_train_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulation,
        "max_steps": len(batches) // job.accumulation,
        "max_length": job.packed or job.longest,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": data.DEVICE == "cpu",
        "use_liger_kernel": peer == "Liger",
    }
    if peer == "Unsloth":
        model, tokenizer = unsloth.load(job, folder)
    else:
        model, tokenizer = data.model(job), data.tokenizer()
        # 128 is TRL's default on an H100 and an H200. Unsloth's is to join a batch's rows.
        settings["pad_to_multiple_of"] = job.multiple if job.multiple > 1 else None
    if job.trainer == "DPO":
        trainer, arguments = DPOTrainer, DPOConfig(learning_rate=1e-6, **settings)
        rows: list[Any] = data.preferences(batches)
    else:
        # Packing sorts the rows by their longest sequence, and the sampler does not shuffle.
        packing = {"packing": True, "shuffle_dataset": True} if job.packed else {}
        trainer, arguments = SFTTrainer, SFTConfig(learning_rate=2e-5, **packing, **settings)
        rows = [{"input_ids": row} for batch in data.sequences(batches) for row in batch]
    return trainer(
        model=model,
        args=arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=callbacks,
    )
