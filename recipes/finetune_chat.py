"""Finetune a chat model on conversations, with TRL's `SFTTrainer` and LoRA or QLoRA.

    python recipes/finetune_chat.py --data chats.jsonl --steps 200
    python recipes/finetune_chat.py --data chats.jsonl --steps 200 --resume
    python recipes/finetune_chat.py --data chats.jsonl --4bit --checkpointing

The rows are OpenAI's messages, ShareGPT, Alpaca, or a prompt and a completion, and the loss is on
the assistant's turns. Without --data, the conversations are synthetic. normswap is the one line
that adds `NormSwap()` to the callbacks.

Alpaca's input follows its instruction after a blank line, and `developer` is read as `system`. Of a
prompt and a completion, only the completion is learned. A message with an image is refused, and the
default model's template has no place for tools. Unused columns and keys are listed, and sequences
that are cut are counted. It saves the adapters, or with --full all weights.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

import normswap
from helpers import chats, data, runs
from helpers.templates import check_template

SAME_ON_RESUME = ("full", "4bit", "batch_size", "length", "accumulate")


def synthetic_rows() -> data.Rows:
    """Questions from a template, answered by pieces of Python's own help topics."""
    rows = {}
    for topic, text in topics.items():
        paragraphs = text.strip().split("\n\n")
        answers = ["\n\n".join(paragraphs[i : i + 4]) for i in range(0, len(paragraphs), 4)]
        for first in range(0, len(answers), 4):
            rows[f"{topic} {first}"] = {"messages": (chat := [])}
            for part, answer in enumerate(answers[first : first + 4], first + 1):
                chat.append({"role": "user", "content": f"Explain {topic}, part {part}."})
                chat.append({"role": "assistant", "content": answer})
    return rows


def read_chats(options: argparse.Namespace) -> dict[str, chats.Chat]:
    """Each conversation, by its place in the source."""
    rows = data.read_rows(options, chats.COLUMNS, "json") if options.data else synthetic_rows()
    found = {}
    for place, row in rows.items():
        try:
            found[place] = chats.to_chat(row)
        except ValueError as error:
            sys.exit(f"error: {place}: {error}")
    flaws = {place: flaw for place, chat in found.items() if (flaw := chat.flaw())}
    for cause in dict.fromkeys(flaws.values()):
        data.leave_out(found, [place for place in flaws if flaws[place] == cause], cause)
    if len(found) < 2:
        sys.exit(f"error: {options.data} needs at least two conversations, and has {len(found)}")
    print(f"{len(found)} {'' if options.data else 'synthetic '}conversations")
    return found


def to_datasets(
    found: dict[str, chats.Chat], tokenizer: Any, length: int
) -> list[datasets.Dataset]:
    """Training and validation sequences. A tenth of the conversations, at most 64, is held out."""
    kept, cut, unused = [], 0, defaultdict(list)
    for place, chat in found.items():
        try:
            for what in dict.fromkeys(chat.unused + check_template(chat, tokenizer)):
                unused[what].append(place)
            rows = chats.tokenize(chat, tokenizer)
        except ValueError as error:
            sys.exit(f"error: {place}: {error}")
        cut += any(len(row["labels"]) > length for row in rows)
        if rows := [row for row in rows if max(row["labels"][:length]) != chats.IGNORED]:
            kept.append(rows)
    for what, places in unused.items():
        print(f"note: {what} is ignored in {len(places)} conversations, first in {places[0]}")
    print(f"{cut} conversations are cut at {length} tokens, {len(found) - len(kept)} to no answer")
    if len(kept) < 2:
        sys.exit(
            f"error: --length {length} leaves an answer in {len(kept)} conversations; raise it"
        )
    random.Random(0).shuffle(kept)
    held_out = min(max(len(kept) // 10, 1), 64)
    return [
        datasets.Dataset.from_list([row for rows in part for row in rows])
        for part in (kept[held_out:], kept[:held_out])
    ]


def step_of(checkpoint: Path) -> int | None:
    """`None` if a kill cut the checkpoint short: the trainer writes this file last."""
    try:
        return json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
    except (OSError, ValueError):
        return None


class Meter(transformers.TrainerCallback):
    """Each step's time, which leaves out checkpoints, and the tokens seen by its end."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.tokens: list[float] = []
        self.start = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        # The trainer has read the loss by now, and so has waited for the GPU.
        if "loss" in logs:
            self.seconds.append(time.perf_counter() - self.start)
            self.tokens.append(logs["num_tokens"])

    def tokens_per_second(self) -> float:
        """Without padding, and over the last three quarters, which leaves out compilation."""
        first = len(self.seconds) // 4
        seconds = sum(self.seconds[first + 1 :])
        return (self.tokens[-1] - self.tokens[first]) / seconds if seconds else float("nan")


def parse_options(argv: list[str] | None) -> argparse.Namespace:
    gpu = runs.has_gpu()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    data.add_options(parser, "by default, synthetic conversations")
    add("--output", type=Path, help="by default outputs/chat, or outputs/chat-stock")
    add("--steps", type=int, default=200 if gpu else 20)
    add("--batch-size", type=int, default=8 if gpu else 2)
    add("--length", type=int, default=1024 if gpu else 128, help="longer sequences are cut")
    add("--learning-rate", type=float, help="by default 2e-4, or 2e-5 with --full")
    add("--accumulate", type=int, default=1, help="batches in each step")
    add("--save-every", type=int, default=100, help="steps between checkpoints")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--full", action="store_true", help="train all the weights, not LoRA adapters")
    add("--4bit", action="store_true", help="QLoRA: keep the frozen weights in 4 bits")
    add("--checkpointing", action="store_true", help="save memory by running each block twice")
    add("--liger", action="store_true", help="use Liger's kernels too; needs a GPU")
    add("--stock", action="store_true", help="leave normswap out, to compare")
    options = parser.parse_args(argv)
    for name in ("steps", "batch_size", "length", "learning_rate", "accumulate", "save_every"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if options.liger and not (gpu and transformers.utils.is_liger_kernel_available()):
        parser.error("--liger needs a GPU and the package liger-kernel")
    if vars(options)["4bit"] and options.full:
        parser.error("--4bit freezes the weights, so it cannot go with --full")
    if vars(options)["4bit"] and not transformers.utils.is_bitsandbytes_available():
        parser.error("--4bit needs the package bitsandbytes")
    options.output = options.output or Path("outputs/chat" + "-stock" * options.stock)
    return options


def load_model(options: argparse.Namespace, bf16: bool) -> Any:
    # Weights that are trained need fp32, or small updates are rounded away.
    settings: dict[str, Any] = {
        "dtype": torch.bfloat16 if bf16 and not options.full else torch.float32
    }
    if vars(options)["4bit"]:
        settings["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=settings["dtype"],
        )
        # Weights are quantised as they are loaded, so each rank loads onto its own GPU.
        gpu = int(os.environ.get("LOCAL_RANK", "0"))
        settings["device_map"] = {"": gpu if torch.cuda.is_available() else "cpu"}
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, **settings)
    for layer in model.modules():
        # On some CPUs, an evaluation would repack 4-bit weights for good, for inference only.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    transformers.set_seed(0)
    conversations = read_chats(options)
    gpu = torch.cuda.is_available()
    bf16 = gpu and torch.cuda.is_bf16_supported(False)
    try:
        model = load_model(options, bf16)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
    if not tokenizer.chat_template:
        sys.exit(f"error: {options.model} has no chat template; choose an instruction-tuned model")
    training, validation = to_datasets(conversations, tokenizer, options.length)
    steps = {path: step_of(path) for path in options.output.glob("checkpoint-*")}
    for path, step in steps.items():
        if options.resume and step and step >= options.steps:
            sys.exit(f"error: {path} holds the finished model; raise --steps to go on")
    is_main = os.environ.get("RANK", "0") == "0"
    checkpoint = runs.prepare_output(options, steps, SAME_ON_RESUME, is_main)

    arguments = trl.SFTConfig(
        str(options.output),
        max_steps=options.steps,
        max_length=options.length,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulate,
        gradient_checkpointing=options.checkpointing,
        learning_rate=options.learning_rate or (2e-5 if options.full else 2e-4),
        warmup_steps=options.steps // 20,
        bf16=bf16,
        fp16=gpu and not bf16,
        use_liger_kernel=options.liger,
        dataloader_pin_memory=gpu,
        logging_steps=1,
        save_steps=options.save_every,
        save_total_limit=1,
        report_to=[],
    )
    lora, meter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"), Meter()
    trainer = trl.SFTTrainer(
        model,
        arguments,
        train_dataset=training,
        eval_dataset=validation,
        processing_class=tokenizer,
        peft_config=None if options.full else lora,
        callbacks=[meter] if options.stock else [meter, normswap.NormSwap()],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(checkpoint and str(checkpoint))
    report = normswap.report(model)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return

    speed, peak = meter.tokens_per_second(), runs.peak_gib()
    metrics = {
        "validation_loss_before": before,
        "validation_loss_after": after,
        "tokens_per_second": speed,
        "peak_gib": peak,
        "losses": [row["loss"] for row in trainer.state.log_history if "loss" in row],
    }
    (options.output / "metrics.json").write_text(json.dumps(metrics))
    print(f"\n{report}\n\nvalidation loss: {before:.4f} before, {after:.4f} after")
    print(f"{speed:,.0f} tokens per second, {peak:.2f} GiB at the peak\nsaved to {options.output}")


if __name__ == "__main__":
    main()
