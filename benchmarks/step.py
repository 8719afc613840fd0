"""Forward plus backward of whole backbones, beside the peers and the ceiling."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import parallel, store
from benchmarks.models import MODELS, PRECISIONS, variant
from normswap.cli import timing

VARIANTS = ["stock", "ours", "ours, fuse=False", "F.rms_norm", "Liger", "norms compiled", "ceiling"]
BLOCK_VARIANTS = ["blocks compiled", "ours, blocks compiled"]
COMPILED_BLOCKS = ("Qwen3-0.6B", "BERT-base", "ViT-B")


class Step:
    def __init__(
        self, model: nn.Module, inputs: dict[str, Any], mixed: bool, dy: dict[Any, Any]
    ) -> None:
        self.model, self.inputs, self.mixed, self.dy = model, inputs, mixed, dy
        self.parameters = [p for name, p in model.named_parameters() if "pooler" not in name]

    def forward(self) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, self.mixed):
            return self.model(**self.inputs).last_hidden_state

    def __call__(self) -> None:
        out = self.forward()
        if out.dtype not in self.dy:
            self.dy[out.dtype] = torch.randn_like(out)
        torch.autograd.grad(out, self.parameters, self.dy[out.dtype], allow_unused=True)

    def held_gib(self) -> float:
        """The memory that the forward keeps for the backward."""
        before = torch.cuda.memory_allocated()
        out = self.forward()
        return round((torch.cuda.memory_allocated() - before - out.nbytes) / 2**30, 3)


def build_steps(
    name: str, precision: str, variants: list[str], warmups: int, **overrides: Any
) -> dict[str, Step]:
    mixed = precision == "bf16-mixed"
    dtype = torch.float32 if mixed else torch.bfloat16
    model, inputs, dy = MODELS[name].build(dtype, **overrides), MODELS[name].inputs(dtype), {}
    models = {label: variant(model, label) for label in variants}
    steps = {label: Step(m, inputs, mixed, dy) for label, m in models.items() if m is not None}
    for step in [*steps.values()] * warmups:
        step()
    return steps


def prepare(job: tuple[str, str], options: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    name, precision = job
    variants = VARIANTS + (BLOCK_VARIANTS if name in COMPILED_BLOCKS else [])
    if name == "ConvNeXt-T":
        # Its norms turn the tensors channels-last, so it is slower without them.
        variants = [label for label in variants if label not in ("ceiling", "norms compiled")]
    if options.no_compile or "small" in name:
        variants = [label for label in variants if "compiled" not in label]
    # Two layers compile all that the whole model needs, in a fraction of the memory.
    build_steps(name, precision, variants, 4, num_hidden_layers=2, depths=[1] * 4, vocab_size=30000)

    def measure() -> dict[str, Any]:
        steps = build_steps(name, precision, variants, 2)
        # Short steps are noisier, and get more rounds.
        is_short = timing.seconds(steps["stock"]) < 0.1
        times = timing.interleaved(steps, options.rounds * (3 if is_short else 1))
        held = {label: step.held_gib() for label, step in steps.items()}
        speeds = {label: round(times["stock"] / value, 3) for label, value in times.items()}
        print(name, precision, f"{1e3 * times['stock']:.1f} ms", speeds, held, flush=True)
        milliseconds = {label: round(1e3 * value, 2) for label, value in times.items()}
        row = {"model": name, "batch": MODELS[name].batch, "precision": precision}
        if BLOCK_VARIANTS[0] in steps:
            # These two differ by under 1%, which takes many more rounds to see.
            pair = timing.interleaved({v: steps[v] for v in BLOCK_VARIANTS}, 8 * options.rounds)
            row["compiled_ratio"] = round(pair[BLOCK_VARIANTS[0]] / pair[BLOCK_VARIANTS[1]], 3)
        return {**row, "milliseconds": milliseconds, "held_gib": held}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peers")
    options = parser.parse_args()
    names = sorted(options.models, key=lambda name: name not in COMPILED_BLOCKS)
    jobs = [(name, precision) for name in names for precision in PRECISIONS]
    for row in parallel.run(functools.partial(prepare, options=options), jobs, workers=14):
        store.update("step", row, ("model", "precision"))


if __name__ == "__main__":
    main()
