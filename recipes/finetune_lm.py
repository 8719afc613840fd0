"""Finetune a causal language model on a text file or a column of texts, with Lightning.

    python recipes/finetune_lm.py --data notes.txt --steps 200
    python recipes/finetune_lm.py --lora --devices 2 --strategy ddp
    python recipes/finetune_lm.py --data notes.txt --steps 200 --resume

normswap is the one line that adds `NormSwap()` to the callbacks.

Without --data, the text is Python's help topics.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import warnings
import zipfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, Subset

import normswap
from helpers import data, runs

SAME_ON_RESUME = ("lora", "batch_size", "length", "accumulate", "devices")


def read_documents(options: argparse.Namespace) -> list[str]:
    """A text file is one document; any other source has one in each row."""
    if options.data is None:
        return list(topics.values())
    field, rows = options.field, data.read_rows(options, [options.field], default="text")
    for place, row in rows.items():
        if not isinstance(row.get(field), str):
            sys.exit(f'error: {place}: expected a string "{field}" among {list(row)}; see --field')
    if not any(row[field].strip() for row in rows.values()):
        sys.exit(f"error: {options.data} is empty")
    empty = [place for place, row in rows.items() if not row[field].strip()]
    data.leave_out(rows, empty, f'an empty "{field}"')
    return [row[field] for row in rows.values()]


def split_into_blocks(documents: list[str], tokenizer: Any, length: int) -> list[torch.Tensor]:
    """Training and validation blocks. The last tenth of the text is held out."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids = [i for row in tokenizer(documents, verbose=False).input_ids for i in row + end]
    count = len(ids) // length
    if count < 2:
        sys.exit(f"error: the data has {len(ids)} tokens, but --length {length} needs {2 * length}")
    blocks = torch.tensor(ids[: count * length]).view(count, length)
    return list(blocks.tensor_split([count - max(count // 10, 1)]))


def training_batches(blocks: torch.Tensor, options: argparse.Namespace, done: int) -> DataLoader:
    """All steps as one epoch in a fixed order, so that a resumed run goes on where it stopped."""
    per_step = options.batch_size * options.accumulate * options.devices
    # Lightning counts the steps done as part of this epoch, which must outlast the run.
    start, end = done * per_step, (done + options.steps + 1) * per_step
    generator = torch.Generator().manual_seed(0)
    passes = [torch.randperm(len(blocks), generator=generator) for _ in range(0, end, len(blocks))]
    return DataLoader(Subset(blocks, torch.cat(passes)[start:end]), options.batch_size)


def step_of(checkpoint: Path) -> int | None:
    """`None` if a kill cut the file short, before the index that ends a zip archive."""
    return int(checkpoint.stem.split("-")[1]) if zipfile.is_zipfile(checkpoint) else None


def load_model(options: argparse.Namespace) -> Any:
    auto = transformers.AutoModelForCausalLM
    if options.random_weights:
        config = transformers.AutoConfig.from_pretrained(options.model)
        model = auto.from_config(config, dtype=torch.float32)
    else:
        model = auto.from_pretrained(options.model, dtype=torch.float32)
    if options.checkpointing:
        # The first is the newer name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if options.lora:
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    return model.train()


class LanguageModel(L.LightningModule):
    def __init__(self, model: Any, learning_rate: float, warmup: int = 0, clip: float = 0) -> None:
        super().__init__()
        self.model, self.learning_rate, self.warmup, self.clip = model, learning_rate, warmup, clip

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, ids: torch.Tensor) -> None:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        self.log("validation_loss", loss, sync_dist=True)

    def configure_optimizers(self) -> Any:
        trained = [p for p in self.trainer.model.parameters() if p.requires_grad]
        # The fused optimizer would undo fp16's loss scale itself, too late for clipping.
        fused = self.trainer.precision != "16-mixed"
        optimizer = torch.optim.AdamW(trained, lr=self.learning_rate, fused=fused)
        ramp = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(1, (step + 1) / (self.warmup + 1))
        )
        return [optimizer], [{"scheduler": ramp, "interval": "step"}]

    def configure_gradient_clipping(self, optimizer: Any, *_: Any, **__: Any) -> None:
        """Lightning's own clipping refuses a fused optimizer, and FSDP."""
        if self.clip and hasattr(self.trainer.model, "clip_grad_norm_"):
            self.trainer.model.clip_grad_norm_(self.clip)
        elif self.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.clip)


class Meter(L.Callback):
    """Each step's loss, and each batch's time, which leaves out checkpoints."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.start = self.loss = 0.0

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        # Lightning has divided each loss by the number of batches in a step.
        self.loss += outputs["loss"].item()
        self.seconds.append(time.perf_counter() - self.start)
        if trainer.global_step > len(self.losses):
            self.losses.append(self.loss)
            self.loss = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]

    def batches_per_second(self) -> float:
        """Over the last three quarters, which leaves out compilation."""
        seconds = self.seconds[len(self.seconds) // 4 + 1 :]
        return len(seconds) / sum(seconds) if seconds else float("nan")


def parse_options(argv: list[str] | None = None) -> argparse.Namespace:
    gpu = runs.has_gpu()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    data.add_options(parser, "by default, Python's own help topics")
    add("--field", default="text", help="the column that holds the text")
    add("--output", type=Path, help="by default outputs/finetuned, or outputs/finetuned-stock")
    add("--steps", type=int, default=200 if gpu else 20)
    add("--batch-size", type=int, default=8 if gpu else 2)
    add("--length", type=int, default=512 if gpu else 128)
    add("--learning-rate", type=float, help="by default 5e-5, or 5e-4 with --lora")
    add("--warmup", type=int, help="steps over which the rate rises; by default a twentieth")
    add("--clip", type=float, default=1.0, help="the gradient's largest norm; 0 for no limit")
    add("--accumulate", type=int, default=1, help="batches in each step")
    add("--save-every", type=int, default=100, help="steps between checkpoints")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--lora", action="store_true", help="train LoRA adapters, and save them merged")
    add("--checkpointing", action="store_true", help="save memory by running each block twice")
    add("--strategy", default="auto", help="a Lightning strategy, such as ddp or fsdp")
    add("--devices", type=int, default=1)
    add("--random-weights", action="store_true", help="read only the config and the tokenizer")
    add("--stock", action="store_true", help="leave normswap out, to compare")
    options = parser.parse_args(argv)
    for name in ("steps", "batch_size", "accumulate", "save_every", "devices"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if options.warmup is None:
        options.warmup = options.steps // 20
    if options.length < 2 or min(options.warmup, options.clip, options.learning_rate or 0) < 0:
        parser.error("--length must be above 1; --warmup, --clip and --learning-rate not negative")
    options.output = options.output or Path("outputs/finetuned" + "-stock" * options.stock)
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    L.seed_everything(0, verbose=False)
    documents = read_documents(options)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = load_model(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
    train, held_out = split_into_blocks(documents, tokenizer, options.length)
    steps = {path: step_of(path) for path in options.output.glob("checkpoint-*.ckpt")}
    checkpoint = runs.prepare_output(options, steps, SAME_ON_RESUME, rank_zero_only.rank == 0)
    training = training_batches(train, options, steps[checkpoint] if checkpoint else 0)
    validation = DataLoader(held_out, options.batch_size)

    gpu, meter = torch.cuda.is_available(), Meter()
    half = "bf16-mixed" if gpu and torch.cuda.is_bf16_supported(False) else "16-mixed"
    saver = ModelCheckpoint(
        options.output,
        "checkpoint-{step}",
        every_n_train_steps=options.save_every,
        auto_insert_metric_name=False,
        enable_version_counter=False,
    )
    trainer = L.Trainer(
        callbacks=[meter, saver] if options.stock else [meter, saver, normswap.NormSwap()],
        accelerator="cuda" if gpu else "cpu",
        precision=half if gpu else "32-true",
        strategy=options.strategy,
        devices=options.devices,
        max_steps=options.steps,
        accumulate_grad_batches=options.accumulate,
        limit_val_batches=8,
        logger=False,
        enable_model_summary=False,
    )
    rate = options.learning_rate or (5e-4 if options.lora else 5e-5)
    module = LanguageModel(model, rate, options.warmup, options.clip)
    before = trainer.validate(module, validation, verbose=False)[0]["validation_loss"]
    # `training_batches` and `prepare_output` have seen to both.
    warnings.filterwarnings("ignore", "You're resuming from|Checkpoint directory .* is not empty")
    trainer.fit(module, training, ckpt_path=checkpoint)
    report = normswap.report(module)
    after = trainer.validate(module, validation, verbose=False)[0]["validation_loss"]
    # Every rank takes part, because a sharding strategy gathers the weights here.
    weights = trainer.strategy.lightning_module_state_dict()
    if not trainer.is_global_zero:
        return

    tokens = options.batch_size * options.length * trainer.world_size
    speed, peak = tokens * meter.batches_per_second(), runs.peak_gib()
    metrics = {
        "validation_loss_before": before,
        "validation_loss_after": after,
        "tokens_per_second": speed,
        "peak_gib": peak,
        "losses": meter.losses,
    }
    if trainer.world_size > 1:
        module = LanguageModel(load_model(options), 0.0)
        module.load_state_dict(weights)
    (module.model.merge_and_unload() if options.lora else module.model).save_pretrained(
        options.output
    )
    tokenizer.save_pretrained(options.output)
    (options.output / "metrics.json").write_text(json.dumps(metrics))

    print(f"\n{report}\n\nvalidation loss: {before:.4f} before, {after:.4f} after")
    print(f"{speed:,.0f} tokens per second, {peak:.2f} GiB at the peak\nsaved to {options.output}")


if __name__ == "__main__":
    main()
