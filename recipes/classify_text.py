"""Finetune an encoder to classify text, with Hugging Face's `Trainer`.

    python recipes/classify_text.py --data reviews.jsonl

Each row has a "text" and a "label". Without --data, the task is to tell which standard-library
module a docstring comes from. normswap is the line `normswap.patch(model)`.

A missing label, such as NA, is an error, and so are two that differ only in case or a final period.
A class of one row is pointed out.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import random
import re
import sys
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

import normswap
from helpers import data, runs


def read_examples(options: argparse.Namespace) -> list[tuple[str, str]]:
    if options.data is None:
        return sorted(
            {
                (text, name)
                for name in ("decimal", "logging", "os", "asyncio")
                for _, owner in inspect.getmembers(importlib.import_module(name))
                for member in (owner, *(vars(owner).values() if inspect.isclass(owner) else ()))
                if inspect.isroutine(member) and len(text := member.__doc__ or "") > 50
            }
        )
    rows = data.read_rows(options, ["text", "label"], default="json")
    examples = {place: to_example(place, row) for place, row in rows.items()}
    empty = [place for place, (text, _) in examples.items() if not text.strip()]
    data.leave_out(examples, empty, 'an empty "text"')
    if len(examples) < 5 or len({label for _, label in examples.values()}) < 2:
        sys.exit(f"error: {options.data} needs at least five examples and two labels")
    check_classes({place: label for place, (_, label) in examples.items()})
    return list(examples.values())


def check_classes(labels: dict[str, str]) -> None:
    """A slip in typing a label would make a class of its own."""
    counts, first = Counter(labels.values()), {}
    for place, label in labels.items():
        other = labels[earlier := first.setdefault(label.casefold().rstrip("."), place)]
        if other != label:
            sys.exit(
                f"error: {place}: the label {label!r} is {other!r} in {earlier}; spell them alike, "
                "or give two classes two names"
            )
        if counts[label] == 1:
            print(f"note: {place}: no other row has the label {label!r}")


def to_example(place: str, row: dict[str, Any]) -> tuple[str, str]:
    """The labels 1, 1.0, "1" and "1 " are one class."""
    if not isinstance(row.get("text"), str) or "label" not in row:
        sys.exit(f'error: {place}: expected a string "text" and a "label" among {list(row)}')
    label = row["label"]
    # NaN, which pandas writes for a missing label, differs from itself.
    if not isinstance(label, (str, int, float)) or label != label or not str(label).strip():
        sys.exit(f"error: {place}: the label must be a name or a number, got {label!r}")
    name = unicodedata.normalize("NFKC", str(label)).strip()
    if name.lower() in data.MISSING:
        sys.exit(
            f"error: {place}: the label {label!r} stands for a missing value; remove the row, or "
            "rename the class if it is one"
        )
    return row["text"], re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def accuracy(prediction: Any) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    data.add_options(parser, "by default, docstrings")
    parser.add_argument("--output", type=Path, default=Path("outputs/classifier"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=64, help="tokens at which a text is cut")
    options = parser.parse_args(argv)
    if min(options.steps, options.length) < 1:
        parser.error("--steps and --length must be positive")

    transformers.set_seed(0)
    examples = read_examples(options)
    random.shuffle(examples)
    counts = dict(sorted(Counter(label for _, label in examples).items()))
    print(f"{len(examples)} examples in {len(counts)} classes: {counts}")
    labels = list(counts)
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.output).close()
    except OSError as error:
        sys.exit(f"error: cannot write to the folder {options.output}: {error}")
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            options.model, id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
    length = min(options.length, tokenizer.model_max_length)
    rows = [
        {**tokenizer(text, truncation=True, max_length=length), "label": labels.index(label)}
        for text, label in examples
    ]
    cut = sum(len(tokenizer(text, verbose=False).input_ids) > length for text, _ in examples)
    print(f"{cut} texts are cut at {length} tokens; see --length")
    normswap.patch(model)

    gpu = runs.has_gpu()
    arguments = transformers.TrainingArguments(
        str(options.output),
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
    report = normswap.report(model)
    after = trainer.evaluate()["eval_accuracy"]
    trainer.save_model()
    print(f"{report}\naccuracy: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
