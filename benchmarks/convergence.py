"""Five patched and five stock training runs, from starts that differ by one part in a million.

SmolLM2-135M trains from random weights on the bytes of Python's help topics, in bf16-mixed, at
3e-4 without warm-up. Single curves part by chance there, so compare the spreads.
"""

from __future__ import annotations

import multiprocessing
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import normswap
from benchmarks import store
from benchmarks.models import MODELS

STEPS, BATCH, LENGTH, STARTS = 200, 4, 512, 5


def train(variant: str, start: int) -> dict[str, Any]:
    torch.manual_seed(0)
    model = MODELS["SmolLM2-135M small"].build(
        torch.float32, transformers.AutoModelForCausalLM, vocab_size=256
    )
    text = torch.tensor(list("".join(topics.values()).encode()), device="cuda")
    offsets = torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1), device="cuda")
    torch.manual_seed(1 + start)
    for parameter in model.parameters():
        parameter.data *= 1 + 1e-6 * torch.randn_like(parameter)
    if variant == "ours":
        normswap.patch(model, strict=True)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True), []
    for offset in offsets:
        ids = text[offset + torch.arange(LENGTH, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    first, *_ = values = torch.stack(losses).tolist()
    return {
        "variant": variant,
        "first": round(first, 4),
        "last_ten": round(statistics.mean(values[-10:]), 4),
    }


def main() -> None:
    jobs = [(variant, start) for variant in ("stock", "ours") for start in range(STARTS)]
    with multiprocessing.get_context("spawn").Pool(len(jobs)) as pool:
        rows = pool.starmap(train, jobs)
    print(*rows, sep="\n")
    store.save("convergence", rows)


if __name__ == "__main__":
    main()
