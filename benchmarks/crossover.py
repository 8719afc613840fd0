"""Where Triton overtakes ATen in a LayerNorm model, as the batch grows, and what `auto` picks."""

from __future__ import annotations

from typing import Any

import normswap
from benchmarks import store
from benchmarks.models import MODELS, PRECISIONS, Row
from benchmarks.step import Step
from normswap.cli import timing

BATCHES = {"ViT-B": (32, 64, 80), "BERT-base": (8, 16, 32)}


def measure(name: str, batch_size: int, precision: str) -> dict[str, Any]:
    recipe = Row(name, (batch_size, *MODELS[name].batch[1:]), precision)
    stock, inputs, dy = recipe.build(), recipe.inputs(), {}
    models = {"stock": stock}
    # The limit is about the host's time, which a replay would hide.
    for kernel in ("triton", "auto"):
        models[kernel] = normswap.patch(timing.twin(stock), kernel=kernel, replay=False)
    steps = {label: Step(model, recipe, inputs, dy) for label, model in models.items()}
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
