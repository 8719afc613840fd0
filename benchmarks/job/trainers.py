"""Each peer's `SFTTrainer` for a job, set up as its users do."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import trl

import normswap
from benchmarks import baseline
from benchmarks.job import data, unsloth
from benchmarks.job.jobs import ACCUMULATION, RANK, Job, Lengths
from normswap.cli import timing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PATCHES = {"ours": {}, "recompute": {"recompute": True}, "replay": {"replay": True}}
"""The peers that are this commit of normswap, and their arguments to `patch`."""

_TRL_DEFAULTS = {
    "bf16": True,
    "gradient_checkpointing": True,
    "learning_rate": 2e-5,
    "max_grad_norm": 1.0,
    "optim": "adamw_torch_fused",
    "seed": 42,
    "warmup_steps": 0,
    "weight_decay": 0.0,
}
"""Spelled out, because Unsloth changes several, and the losses could then not be compared."""


class _CompileBlocks(transformers.TrainerCallback):
    def on_train_begin(self, *args: Any, model: Any, **kwargs: Any) -> None:
        """Not earlier: `train` turns checkpointing on, which undoes the compiling inside it."""
        timing.compile_blocks(model)


def build(job: Job, peer: str, lengths: Lengths, folder: Path) -> Any:
    """A trainer that goes through micro-batches of these `lengths` once, in order."""
    model, tokenizer = unsloth.load(job, DEVICE, folder) if peer == "Unsloth" else _load(job)
    data.draw_adapters(model, DEVICE)
    # TRL's default on an H100 and an H200. Unsloth's is to join a batch's rows without padding.
    padding = {} if peer == "Unsloth" else {"pad_to_multiple_of": 128 if job.padded else None}
    arguments = trl.SFTConfig(
        output_dir=str(folder),
        per_device_train_batch_size=job.batch_size,
        gradient_accumulation_steps=ACCUMULATION,
        max_steps=len(lengths) // ACCUMULATION,
        max_length=job.longest,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
        use_liger_kernel=peer == "Liger",
        **padding,
        **_TRL_DEFAULTS,
    )
    trainer = trl.SFTTrainer(
        model=model, args=arguments, train_dataset=data.dataset(lengths), processing_class=tokenizer
    )
    if peer == "compiled":
        trainer.add_callback(_CompileBlocks())
    elif peer == "before":
        baseline.package().patch(trainer)
    elif peer in PATCHES:
        normswap.patch(trainer, **PATCHES[peer])
    return trainer


def _load(job: Job) -> tuple[Any, Any]:
    dtype = torch.bfloat16 if job.lora else torch.float32
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(data.config(job), dtype=dtype)
    data.draw_weights(model, DEVICE)
    if job.lora:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=RANK,
            lora_alpha=2 * RANK,
            lora_dropout=job.dropout,
            target_modules="all-linear",
        )
        model = peft.get_peft_model(model, lora)
    return model, data.tokenizer()
