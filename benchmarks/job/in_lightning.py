"""A job in Lightning's `Trainer`: bf16-mixed, with fused AdamW and no checkpointing."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from benchmarks.job import data
from benchmarks.job.batches import Batch
from benchmarks.job.jobs import Job
from normswap.cli import timing

_STEPS_WITH_NORMS = 8
"""Nothing else here needs the gradients' norm, so it is taken only early in the warm-up."""


class Run(lightning.Callback):
    """Goes through `batches` once, in order."""

    padding_free = False

    def __init__(
        self, job: Job, peer: str, batches: list[Batch], callbacks: list[Any], folder: Path
    ) -> None:
        self.model, self.batches = data.model(job), batches
        self.inputs = _collate(job, self.model.config, batches)
        self.losses: list[Tensor] = []
        self.gradient_norms: list[Tensor] = []
        if peer == "compiled":
            timing.compile_blocks(self.model)
        self.trainer = lightning.Trainer(
            accelerator=data.DEVICE,
            devices=1,
            precision="bf16-mixed",
            max_epochs=1,
            callbacks=[*callbacks, self],
            # Looking for a cluster would start MPI, wherever mpi4py is installed.
            plugins=[LightningEnvironment()],
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )

    def train(self, after_step: Callable[[], None]) -> None:
        self.after_step = after_step
        torch.manual_seed(42)
        loader = torch.utils.data.DataLoader(self.inputs, batch_size=None)
        self.trainer.fit(_Module(self.model), loader)

    def on_before_optimizer_step(self, *args: Any) -> None:
        if len(self.gradient_norms) < _STEPS_WITH_NORMS:
            gradients = [weight.grad for weight in self.model.parameters()]
            self.gradient_norms.append(torch.nn.utils.get_total_norm(gradients))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *args: Any) -> None:
        self.losses.append(outputs["loss"])
        self.after_step()


class _Module(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-5, fused=True)


def _collate(job: Job, config: Any, batches: list[Batch]) -> list[dict[str, Tensor]]:
    """Ahead of time, as a loader's workers would."""
    generator, size = torch.Generator().manual_seed(0), job.batch_size
    classes = torch.randint(config.num_labels, (len(batches), size), generator=generator)
    if config.model_type == "vit":
        shape = (len(batches) + size, 3, config.image_size, config.image_size)
        images = torch.randn(shape, generator=generator, pin_memory=data.DEVICE == "cuda")
        return [{"pixel_values": images[i : i + size], "labels": y} for i, y in enumerate(classes)]

    tokenizer, inputs = data.tokenizer(), []
    for rows, labels in zip(data.sequences(batches), classes, strict=True):
        batch = tokenizer.pad(
            {"input_ids": rows}, pad_to_multiple_of=job.multiple, return_tensors="pt"
        )
        if config.model_type != "bert":
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        inputs.append({**batch, "labels": labels})
    return inputs
