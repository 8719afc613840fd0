"""Finetune a chat model on conversations, with TRL's `SFTTrainer` and LoRA.

    python recipes/finetune_chat.py --data chats.jsonl --steps 200
    python recipes/finetune_chat.py --data chats.jsonl --steps 200 --resume

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}, and the loss is
on the assistant's turns. Without a file, the conversations are synthetic. normswap is the one line
that adds `NormSwap()` to the callbacks.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import shutil
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets
import jinja2
import peft
import torch
import transformers
import trl

import normswap

Chat = list[dict[str, str]]

ROLES = ("system", "user", "assistant", "tool")
IGNORED = -100
SAME_ON_RESUME = ("model", "data", "full", "batch_size", "length", "accumulate")


def synthetic_chats() -> dict[str, Chat]:
    """Questions from a template, answered by pieces of Python's own help topics."""
    chats = {}
    for topic, text in topics.items():
        paragraphs = text.strip().split("\n\n")
        answers = ["\n\n".join(paragraphs[i : i + 4]) for i in range(0, len(paragraphs), 4)]
        for first in range(0, len(answers), 4):
            chat = chats[f"{topic} {first}"] = []
            for part, answer in enumerate(answers[first : first + 4], first + 1):
                chat.append({"role": "user", "content": f"Explain {topic}, part {part}."})
                chat.append({"role": "assistant", "content": answer})
    return chats


def read_chats(path: Path, encoding: str = "utf-8-sig") -> dict[str, Chat]:
    """Each conversation, by its place in the file."""
    try:
        lines = path.read_text(encoding).split("\n")
    except (OSError, LookupError) as error:
        sys.exit(f"error: cannot read {path}: {error}")
    except UnicodeError as error:
        sys.exit(f"error: {path}: {error}; save it as UTF-8, or give its --encoding")
    chats = {}
    for number, line in enumerate(lines, 1):
        place = f"{path}, line {number}"
        try:
            if line.strip():
                chats[place] = to_chat(json.loads(line))
        except json.JSONDecodeError as error:
            sys.exit(f"error: {place}: not one JSON object ({error.msg})")
        except ValueError as error:
            sys.exit(f"error: {place}: {error}")
    if len(chats) < 2:
        sys.exit(f"error: {path} needs at least two conversations, and has {len(chats)}")
    return chats


def to_chat(row: Any) -> Chat:
    if not isinstance(row, dict) or not isinstance(chat := row.get("messages"), list):
        raise ValueError('expected an object with a list of "messages"')
    for number, message in enumerate(chat, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f'message {number} needs a "role", one of {", ".join(ROLES)}')
        if not isinstance(message.get("content"), str):
            raise ValueError(f'message {number} needs a string as its "content"')
    roles = [message["role"] for message in chat]
    if "assistant" not in roles or roles[0] == "assistant":
        raise ValueError("a conversation needs an assistant's turn, and must not start with one")
    return chat


def tokenize(chat: Chat, tokenizer: Any) -> list[dict[str, list[int]]]:
    """Sequences with labels on the assistant's turns, whether or not the template marks them.

    A turn is what the template adds after its prompt. A conversation is one sequence, unless the
    template rewrites earlier turns, as Qwen3's does; then each turn gets the context it would have.
    """
    rows: list[dict[str, list[int]]] = []
    for turn, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template(chat[: turn + 1])["input_ids"]
        # Tokens may merge where the prompt ends.
        start = next(
            (i for i, token in enumerate(prompt) if ids[i : i + 1] != [token]), len(prompt)
        )
        labels = [IGNORED] * start + ids[start:]
        if rows and ids[: len(rows[-1]["input_ids"])] == rows[-1]["input_ids"]:
            earlier = rows.pop()["labels"]
            labels[: len(earlier)] = earlier
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def to_datasets(chats: dict[str, Chat], tokenizer: Any, length: int) -> list[datasets.Dataset]:
    """Training and validation sequences. A tenth of the conversations, at most 64, is held out."""
    kept, cut = [], 0
    for place, chat in chats.items():
        try:
            rows = tokenize(chat, tokenizer)
        except jinja2.TemplateError as error:
            sys.exit(f"error: {place}: the model's chat template refuses it: {error}")
        cut += any(len(row["labels"]) > length for row in rows)
        if rows := [row for row in rows if max(row["labels"][:length]) != IGNORED]:
            kept.append(rows)
    print(f"{cut} conversations are cut at {length} tokens, {len(chats) - len(kept)} to no answer")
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


def prepare_output(options: argparse.Namespace) -> str | None:
    """Checks that the run can write its folder and spoils no other; returns what to resume from."""
    folder = options.output
    record, metrics = folder / "options.json", folder / "metrics.json"
    ours = json.loads(json.dumps(vars(options), default=str))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = json.loads(record.read_text()) if record.exists() else ours
        if earlier.get("stock") != options.stock:
            kind = "patched" if options.stock else "--stock"
            sys.exit(f"error: {folder} holds a {kind} run; choose another --output")
        finished, checkpoints = metrics.exists(), list(folder.glob("checkpoint-*"))
        whole = {step: path for path in checkpoints if (step := step_of(path))}
        if options.resume:
            if not whole:
                sys.exit(f"error: {folder} has no checkpoint to resume from")
            if (done := max(whole)) >= options.steps:
                sys.exit(f"error: {whole[done]} holds the finished model; raise --steps to go on")
            for name in SAME_ON_RESUME:
                if earlier[name] != ours[name]:
                    sys.exit(f"error: the run in {folder} has {name}={earlier[name]}")
        elif whole and not finished:
            sys.exit(f"error: {folder} holds an unfinished run; pass --resume, or delete it")
        if os.environ.get("RANK", "0") == "0":
            for path in checkpoints:
                if not options.resume or path not in whole.values():
                    shutil.rmtree(path)
            metrics.unlink(missing_ok=True)
            (draft := folder / "options.tmp").write_text(json.dumps(ours))
            draft.replace(record)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot write to the folder {folder}: {error}")
    return str(whole[max(whole)]) if options.resume else None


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
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, help="a JSON Lines file; by default, synthetic conversations")
    add("--encoding", default="utf-8-sig", help="of the data, such as utf-16 or cp1252")
    add("--output", type=Path, help="by default outputs/chat, or outputs/chat-stock")
    add("--steps", type=int, default=200 if gpu else 20)
    add("--batch-size", type=int, default=8 if gpu else 2)
    add("--length", type=int, default=1024 if gpu else 128, help="longer sequences are cut")
    add("--learning-rate", type=float, help="by default 2e-4, or 2e-5 with --full")
    add("--accumulate", type=int, default=1, help="batches in each step")
    add("--save-every", type=int, default=100, help="steps between checkpoints")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--full", action="store_true", help="train all the weights, not LoRA adapters")
    add("--checkpointing", action="store_true", help="save memory by running each block twice")
    add("--liger", action="store_true", help="use Liger's kernels too; needs a GPU")
    add("--stock", action="store_true", help="leave normswap out, to compare")
    options = parser.parse_args(argv)
    for name in ("steps", "batch_size", "length", "learning_rate", "accumulate", "save_every"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if options.liger and not (gpu and transformers.utils.is_liger_kernel_available()):
        parser.error("--liger needs a GPU and the package liger-kernel")
    options.output = options.output or Path("outputs/chat" + "-stock" * options.stock)
    return options


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    transformers.set_seed(0)
    chats = read_chats(options.data, options.encoding) if options.data else synthetic_chats()
    print(f"{len(chats)} {'' if options.data else 'synthetic '}conversations")
    gpu = torch.cuda.is_available()
    bf16 = gpu and torch.cuda.is_bf16_supported(False)
    try:
        # Weights that are trained need fp32, or small updates are rounded away.
        dtype = torch.bfloat16 if bf16 and not options.full else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {str(error).splitlines()[0]}")
    if not tokenizer.chat_template:
        sys.exit(f"error: {options.model} has no chat template; choose an instruction-tuned model")
    training, validation = to_datasets(chats, tokenizer, options.length)
    checkpoint = prepare_output(options)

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
    trainer.train(checkpoint)
    report = normswap.report(model)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    resident *= 1 if sys.platform == "darwin" else 1024
    speed = meter.tokens_per_second()
    peak = (torch.cuda.max_memory_allocated() if gpu else resident) / 2**30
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
