"""The real SmolLM2-135M-Instruct, finetuned on padded chats: unpadded and padded, beside stock.

All runs of a precision have the same batches and seed, and no dropout. The chats ask about Python's
help topics. A second run of stock, with each batch's rows in reverse order and more padding, shows
how far rounding alone moves the loss. On a CPU, `unpad=False` runs stock's own code.
"""

from __future__ import annotations

import argparse
import random
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import normswap
from benchmarks import store

MODEL, STEPS, BATCH = "HuggingFaceTB/SmolLM2-135M-Instruct", 20, 4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VARIANTS = {"stock": None, "stock, rearranged": None, "unpad=False": False, "unpad=True": True}


def padded_chats() -> list[dict[str, torch.Tensor]]:
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    chats = [
        [
            {"role": "system", "content": "Be exact."},
            {"role": "user", "content": f"Explain `{name}` in Python."},
            {"role": "assistant", "content": " ".join(text.split()[: draw.randint(5, 60)])},
        ]
        for name, text in draw.choices(sorted(topics.items()), k=STEPS * BATCH)
    ]
    batches = []
    for start in range(0, len(chats), BATCH):
        texts = tokenizer.apply_chat_template(chats[start : start + BATCH], tokenize=False)
        batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(DEVICE)
        batches.append({**batch, "labels": batch.input_ids.where(batch.attention_mask == 1, -100)})
    return batches


def rearranged(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        name: torch.nn.functional.pad(tensor.flip(0), (0, 24), value=-100 * (name == "labels"))
        for name, tensor in batch.items()
    }


def train(precision: str, variant: str, batches: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.to(DEVICE).train()
    if VARIANTS[variant] is not None:
        normswap.patch(model, unpad=VARIANTS[variant])
    optimizer, losses, dropped = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), [], []
    for batch in map(rearranged, batches) if variant == "stock, rearranged" else batches:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16-mixed"):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 7))
        print(losses[-1], end=" ", flush=True)
        if VARIANTS[variant]:
            dropped += [e.dropped for e in normswap.report(model).sites if e.computes == "unpad"]
    print(variant)
    row: dict[str, Any] = {"precision": precision, "variant": variant, "losses": losses}
    if taken := [share for share in dropped if share is not None]:
        row["calls_unpadded"] = f"{len(taken)} of {len(dropped)}"
        row["dropped"] = round(statistics.fmean(taken), 3)
    return row


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    batches, rows = padded_chats(), []
    for precision in ("fp32", "bf16-mixed"):
        runs = [train(precision, variant, batches) for variant in VARIANTS]
        for row in runs:
            gaps = [abs(a - b) for a, b in zip(row["losses"], runs[0]["losses"], strict=True)]
            row["mean_gap"] = round(statistics.fmean(gaps), 7)
            row["largest_gap"] = round(max(gaps), 7)
            print({name: value for name, value in row.items() if name != "losses"})
        rows += runs
    store.save("unpad_convergence", rows)


if __name__ == "__main__":
    main()
