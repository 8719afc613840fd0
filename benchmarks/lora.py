"""GPU time of LoRA's kernels in a checkpointed step, by model, tokens and rank, in CUDA graphs."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import parallel, store
from normswap.layout import meta_of
from normswap.lora.plan import LayerMeta, plan_for
from normswap.runtime import philox
from normswap.spec import Kernel

BF16, FP32 = torch.bfloat16, torch.float32
ROUNDS = 5


class Model(NamedTuple):
    layers: int
    width: int
    keys: int
    inner: int

    def adapters(self) -> list[tuple[int, int]]:
        """The widths of the input and the output, for each linear layer of a block."""
        _, width, keys, inner = self
        return [*[(width, out) for out in (width, keys, keys, width, inner, inner)], (inner, width)]


MODELS = {
    "8B": Model(36, 4096, 1024, 12288),
    "1.7B": Model(28, 2048, 1024, 6144),
    "1B": Model(16, 2048, 512, 8192),
}


class Case(NamedTuple):
    model: str
    tokens: int
    rank: int
    p: float


CASES = [
    *[Case("8B", 2400, rank, 0.05) for rank in (8, 16, 32, 64)],
    *[Case("8B", tokens, 16, p) for tokens, p in ((2400, 0.0), (1250, 0.05), (700, 0.0))],
    *[Case("1B", 360, 16, p) for p in (0.0, 0.05)],
    *[Case("1.7B", 16384, 16, p) for p in (0.0, 0.05)],
]


def steps_of(case: Case, width: int, out: int) -> dict[str, Callable[[], Any]]:
    """One adapter's launches, on tensors of its own, so that none is found in the cache."""

    def random(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device="cuda")

    x, y = random(case.tokens, width), random(case.tokens, out)
    a, b = random(case.rank, width, dtype=FP32), random(out, case.rank, dtype=FP32)
    tensors = meta_of(x), None, meta_of(a), meta_of(b)
    plan = plan_for(LayerMeta(*tensors, 2.0, case.p, BF16, FP32, BF16, BF16, Kernel.TRITON))
    factors, dropped, mask, _ = plan.down(x, x, a, b, True, True, None)
    saved = y, dropped, factors, mask
    return {
        "down": lambda: plan.down(x, x, a, b, False, False, None),
        "down, saving": lambda: plan.down(x, x, a, b, True, True, None),
        "up": lambda: plan.up(y, factors, None),
        "backward": functools.partial(plan.backward(saved, (True,) * 3), *saved),
    }


def milliseconds(steps: list[Callable[[], Any]]) -> float:
    graph, origin = torch.cuda.CUDAGraph(), philox.Origin(torch.device("cuda", 0))
    with origin.serving(), torch.cuda.graph(graph):
        _results = [step() for step in steps]
    start, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    graph.replay()
    start.record()
    for _ in range(ROUNDS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / ROUNDS


def prepare(case: Case) -> Callable[[], dict[str, Any]]:
    model = MODELS[case.model]
    blocks = max(1, 2**12 // case.tokens)
    adapters = [steps_of(case, *widths) for widths in model.adapters() * blocks]
    for step in [step for steps in adapters for step in steps.values()]:
        step()

    def measure() -> dict[str, Any]:
        times = {
            name: milliseconds([steps[name] for steps in adapters]) * model.layers / blocks
            for name in adapters[0]
        }
        # The forward runs twice, and saves only the second time.
        times["all"] = sum(times.values()) + times["up"]
        times = {name: round(value, 2) for name, value in times.items()}
        print(*case, times, flush=True)
        return {**case._asdict(), "milliseconds": times}

    return measure


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = parallel.run(prepare, CASES)
    store.save("lora", sorted(rows, key=lambda row: [row[key] for key in Case._fields]))


if __name__ == "__main__":
    main()
