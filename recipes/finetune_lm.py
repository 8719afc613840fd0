"""Finetune a causal language model on a text or JSON Lines file, with Lightning.

    python recipes/finetune_lm.py --data notes.txt --steps 200
    python recipes/finetune_lm.py --lora --devices 2 --strategy ddp

normswap is the one line that adds `NormSwap()` to the callbacks.
"""

from __future__ import annotations

import argparse
import json
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader

import normswap


def read_documents(path: Path | None, field: str) -> list[str]:
    """A text file is one document; a JSON Lines file has one per line."""
    if path is None:
        return list(topics.values())
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {path} is not UTF-8 text (byte {error.start}); save it as UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    documents = [text]
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        documents = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                documents += [json.loads(line)[field] + ""] if line.strip() else []
            except (ValueError, KeyError, TypeError):
                sys.exit(
                    f'error: {path}, line {number}: expected a JSON object with a string "{field}"'
                )
    if not any(document.strip() for document in documents):
        sys.exit(f"error: {path} is empty")
    return documents


def split_into_blocks(documents: list[str], tokenizer: Any, length: int) -> list[torch.Tensor]:
    """Training and validation blocks. The last tenth of the text is held out."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    ids = [i for row in tokenizer(documents, verbose=False).input_ids for i in row + end]
    count = len(ids) // length
    if count < 2:
        sys.exit(f"error: the data has {len(ids)} tokens, but --length {length} needs {2 * length}")
    blocks = torch.tensor(ids[: count * length]).view(count, length)
    return list(blocks.tensor_split([count - max(count // 10, 1)]))


def load_model(options: argparse.Namespace) -> Any:
    auto = transformers.AutoModelForCausalLM
    if options.random_weights:
        config = transformers.AutoConfig.from_pretrained(options.model)
        model = auto.from_config(config, dtype=torch.float32)
    else:
        model = auto.from_pretrained(options.model, dtype=torch.float32)
    if options.lora:
        import peft

        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    return model.train()


class LanguageModel(L.LightningModule):
    def __init__(self, model: Any, learning_rate: float) -> None:
        super().__init__()
        self.model, self.learning_rate = model, learning_rate

    def training_step(self, ids: torch.Tensor) -> torch.Tensor:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, ids: torch.Tensor) -> None:
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        self.log("validation_loss", loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [p for p in self.trainer.model.parameters() if p.requires_grad]
        return torch.optim.AdamW(trained, lr=self.learning_rate, fused=True)


class Meter(L.Callback):
    """Each step's loss, and the time at its end."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.ends: list[float] = []

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self.losses.append(outputs["loss"].item())
        self.ends.append(time.perf_counter())

    def steps_per_second(self) -> float:
        """Over the last three quarters, which leaves out compilation."""
        ends = self.ends[len(self.ends) // 4 :]
        return (len(ends) - 1) / (ends[-1] - ends[0]) if len(ends) > 1 else float("nan")


def parse_options() -> argparse.Namespace:
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    add("--data", type=Path, help="a text or .jsonl file; by default, Python's own help topics")
    add("--field", default="text", help="the key that holds the text in a .jsonl file")
    add("--output", type=Path, default=Path("outputs/finetuned"))
    add("--steps", type=int, default=200 if gpu else 20)
    add("--batch-size", type=int, default=8 if gpu else 2)
    add("--length", type=int, default=512 if gpu else 128)
    add("--learning-rate", type=float, help="by default 5e-5, or 5e-4 with --lora")
    add("--lora", action="store_true", help="train LoRA adapters, and save them merged")
    add("--strategy", default="auto", help="a Lightning strategy, such as ddp or fsdp")
    add("--devices", type=int, default=1)
    add("--random-weights", action="store_true", help="read only the config and the tokenizer")
    add("--stock", action="store_true", help="leave normswap out, to compare")
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.length - 1, options.devices) < 1:
        parser.error("--steps, --batch-size and --devices must be positive, and --length above 1")
    return options


def main() -> None:
    options = parse_options()
    L.seed_everything(0, verbose=False)
    documents = read_documents(options.data, options.field)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = load_model(options)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
    train, held_out = split_into_blocks(documents, tokenizer, options.length)
    training = DataLoader(train, options.batch_size, shuffle=True)
    validation = DataLoader(held_out, options.batch_size)

    gpu, meter = torch.cuda.is_available(), Meter()
    half = "bf16-mixed" if gpu and torch.cuda.is_bf16_supported(False) else "16-mixed"
    trainer = L.Trainer(
        callbacks=[meter] if options.stock else [meter, normswap.NormSwap()],
        accelerator="cuda" if gpu else "cpu",
        precision=half if gpu else "32-true",
        strategy=options.strategy,
        devices=options.devices,
        max_steps=options.steps,
        limit_val_batches=8,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    module = LanguageModel(model, options.learning_rate or (5e-4 if options.lora else 5e-5))
    before = trainer.validate(module, validation, verbose=False)[0]["validation_loss"]
    trainer.fit(module, training)
    report = normswap.report(module)
    after = trainer.validate(module, validation, verbose=False)[0]["validation_loss"]
    # Every rank takes part, because a sharding strategy gathers the weights here.
    weights = trainer.strategy.lightning_module_state_dict()
    if not trainer.is_global_zero:
        return

    tokens = options.batch_size * options.length * trainer.world_size
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    metrics = {
        "validation_loss_before": before,
        "validation_loss_after": after,
        "tokens_per_second": tokens * meter.steps_per_second(),
        "peak_gib": (torch.cuda.max_memory_allocated() if gpu else resident) / 2**30,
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
    print(
        "{tokens_per_second:,.0f} tokens per second, {peak_gib:.2f} GiB at the peak".format(
            **metrics
        )
    )
    print(f"saved to {options.output}")


if __name__ == "__main__":
    main()
