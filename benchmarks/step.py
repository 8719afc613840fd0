"""Forward plus backward of whole backbones, beside the peers: wall time, GPU time and memory."""

from __future__ import annotations

import argparse
import contextlib
import functools
import re
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import baseline, parallel, store
from benchmarks.models import ROWS, Row, variant
from benchmarks.profiler import kernel_microseconds
from normswap.cli import timing

FLOOR = re.compile(
    r"gemm|nvjet|cutlass|xmma|flash|fmha|sdpa|attention|conv(?!ert)|wgrad|dgrad|fprop|splitk", re.I
)
"""The kernels of matmuls, convolutions and attention."""


class Step:
    def __init__(
        self,
        model: nn.Module,
        row: Row,
        inputs: dict[str, Any],
        dy: dict[Any, Any],
        context: Any = contextlib.nullcontext,
    ) -> None:
        self.model, self.row, self.inputs, self.dy, self.context = model, row, inputs, dy, context
        self.parameters = [
            p for n, p in model.named_parameters() if p.requires_grad and "pooler" not in n
        ]
        self.pool_bytes = 0

    def forward(self) -> torch.Tensor:
        is_mixed = self.row.precision != "bf16-true"
        with self.row.attention(), torch.autocast("cuda", self.row.half, is_mixed):
            return self.model(**self.inputs)[0]

    def __call__(self) -> None:
        with self.context():
            out = self.forward()
            if out.dtype not in self.dy:
                self.dy[out.dtype] = torch.randn_like(out)
            torch.autograd.grad(out, self.parameters, self.dy[out.dtype], allow_unused=True)

    def held_gib(self) -> float:
        """The memory that the forward keeps for the backward, with all of a pool of graphs."""
        before = torch.cuda.memory_allocated()
        with self.context():
            out = self.forward()
        held = torch.cuda.memory_allocated() - before - out.nbytes
        return round((held + self.pool_bytes) / 2**30, 3)


def build_steps(row: Row, variants: list[str], is_shallow: bool = False) -> dict[str, Step]:
    model, inputs, dy = row.build(is_shallow), row.inputs(is_shallow), {}
    steps = {}
    for label in variants:
        changed, context = variant(model, label)
        steps[label] = step = Step(changed, row, inputs, dy, context)
        step.pool_bytes = timing.warm_up(step)
    return steps


def prepare(row: Row, options: argparse.Namespace) -> Callable[[], dict[str, Any]]:
    variants = ["stock", "ours", *row.peers, "before"]
    variants = [
        v
        for v in variants
        if (v != "before" or baseline.package()) and not re.search(options.without, v)
    ]
    # A few layers compile all that the whole model needs, in a fraction of the memory.
    build_steps(row, variants, is_shallow=True)

    def measure() -> dict[str, Any]:
        steps = build_steps(row, variants)
        # Short steps are noisier, and get more rounds.
        is_short = timing.seconds(steps["stock"]) < 0.1
        wall = timing.interleaved(steps, options.rounds * (2 if is_short else 1))
        kernels = kernel_microseconds(steps, rounds=2)
        gpu = {
            label: statistics.mean(run.total() for run in runs) for label, runs in kernels.items()
        }
        gpu["floor"] = sum(us for name, us in kernels["ours"][0].items() if FLOOR.search(name))
        others = Counter(
            {name[:90]: us for name, us in kernels["ours"][0].items() if not FLOOR.search(name)}
        )
        result = {
            "milliseconds": {label: round(1e3 * value, 2) for label, value in wall.items()},
            "gpu_milliseconds": {label: round(us / 1e3, 2) for label, us in gpu.items()},
            "held_gib": {label: step.held_gib() for label, step in steps.items()},
        }
        print(row.label, *result.values(), sep="\n  ", flush=True)
        result["our_largest_other_kernels"] = {
            name: round(us / 1e3, 2) for name, us in others.most_common(6)
        }
        return {"row": row.label, **result}

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the rows, such as 'Qwen|VAE'")
    parser.add_argument("--without", default="^$", help="a pattern for variants to leave out")
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    rows = [row for row in ROWS if re.search(options.only, row.label)]
    for row in parallel.run(functools.partial(prepare, options=options), rows):
        store.update("step", row, ("row",))


if __name__ == "__main__":
    main()
