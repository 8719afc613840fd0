"""Where Triton overtakes ATen in a LayerNorm model, as the batch grows, and what `auto` picks."""

from __future__ import annotations

from typing import Any

import torch

import normswap
from benchmarks import store
from benchmarks.models import MODELS, PRECISIONS
from benchmarks.step import Step
from normswap.cli import timing

BATCHES = {"ViT-B": (32, 64, 80), "BERT-base": (8, 16, 32)}


def measure(name: str, batch_size: int, precision: str) -> dict[str, Any]:
    mixed = precision == "bf16-mixed"
    dtype = torch.float32 if mixed else torch.bfloat16
    recipe = MODELS[name]._replace(batch=(batch_size, *MODELS[name].batch[1:]))
    stock, inputs, dy = recipe.build(dtype), recipe.inputs(dtype), {}
    models = {"stock": stock}
    models |= {k: normswap.patch(timing.twin(stock), kernel=k) for k in ("triton", "auto")}
    steps = {label: Step(model, inputs, mixed, dy) for label, model in models.items()}
    timing.interleaved(steps, 2)
    times = {label: round(1e3 * t, 2) for label, t in timing.interleaved(steps, 25).items()}
    backend = normswap.report(models["auto"]).swapped[0].backend
    row = {"model": name, "batch": recipe.batch, "precision": precision, "auto": backend}
    print(row, times, flush=True)
    return {**row, "milliseconds": times}


def main() -> None:
    cases = [(name, size) for name, sizes in BATCHES.items() for size in sizes]
    store.save("crossover", [measure(*c, p) for c in cases for p in PRECISIONS])


if __name__ == "__main__":
    main()
