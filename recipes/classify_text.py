"""Finetune an encoder to classify text, with Hugging Face's `Trainer`.

    python recipes/classify_text.py --data reviews.jsonl

Each line of the file is an object with "text" and "label". Without a file, the task is to tell
which standard-library module a docstring comes from. normswap is the line `normswap.patch(model)`.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import normswap


def read_examples(path: Path | None) -> list[tuple[str, str]]:
    if path is None:
        return sorted(
            {
                (text, name)
                for name in ("decimal", "logging", "os", "asyncio")
                for _, owner in inspect.getmembers(importlib.import_module(name))
                for member in (owner, *(vars(owner).values() if inspect.isclass(owner) else ()))
                if inspect.isroutine(member) and len(text := member.__doc__ or "") > 50
            }
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: cannot read {path} as UTF-8 text: {error}")
    examples = []
    for number, line in enumerate(lines, 1):
        try:
            examples += (
                [((row := json.loads(line))["text"] + "", str(row["label"]))]
                if line.strip()
                else []
            )
        except (ValueError, KeyError, TypeError):
            sys.exit(
                f'error: {path}, line {number}: expected a JSON object with "text" and "label"'
            )
    if len(examples) < 5 or len({label for _, label in examples}) < 2:
        sys.exit(f"error: {path} needs at least five examples and two labels")
    return examples


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--output", default="outputs/classifier")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()

    transformers.set_seed(0)
    examples = read_examples(options.data)
    random.shuffle(examples)
    labels = sorted({label for _, label in examples})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = [
        {**tokenizer(text, truncation=True, max_length=64), "label": labels.index(label)}
        for text, label in examples
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True
    )
    normswap.patch(model)

    gpu = torch.cuda.is_available()
    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        learning_rate=1e-4,
        bf16=gpu and torch.cuda.is_bf16_supported(False),
        dataloader_pin_memory=gpu,
        save_strategy="no",
        report_to=[],
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows[len(rows) // 5 :],
        eval_dataset=rows[: len(rows) // 5],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    before = trainer.evaluate()["eval_accuracy"]
    trainer.train()
    after = trainer.evaluate()["eval_accuracy"]
    trainer.save_model()
    print(f"{normswap.report(model)}\naccuracy: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
