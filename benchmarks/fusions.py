"""GPU time of each fused site and of GroupNorm, forward plus backward, beside peers and floor."""

from __future__ import annotations

import argparse
import copy
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

import normswap
from benchmarks import cases, parallel, store
from benchmarks.profiler import beside_floor

BF16 = torch.bfloat16
ON_CHIP = 227 * 1024
"""Bytes of shared memory on one of an H100's processors."""
MOST_SETS = 32
"""Of inputs, which keep each other out of the cache. A model's small ones stay in it too."""


class Rotary(nn.Module):
    def __init__(self, head: int, has_norms: bool) -> None:
        super().__init__()
        self.has_norms = has_norms
        self.q_norm, self.k_norm = Qwen3RMSNorm(head), Qwen3RMSNorm(head)

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if self.has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        return apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    def liger(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        from liger_kernel.transformers.rope import liger_rotary_pos_emb

        if self.has_norms:
            q, k = cases.liger_norm(q, self.q_norm.weight), cases.liger_norm(k, self.k_norm.weight)
        return liger_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


class Gated(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return self.activation(a) * b

    def liger(self, a: Tensor, b: Tensor) -> Tensor:
        from liger_kernel.ops import LigerGELUMulFunction, LigerSiLUMulFunction

        is_silu = isinstance(self.activation, nn.SiLU)
        return (LigerSiLUMulFunction if is_silu else LigerGELUMulFunction).apply(a, b)


class Beside:
    """`Beside(y) + total` is `(y, total)`: a block adds to its sum, and this does so for free."""

    def __init__(self, y: Tensor) -> None:
        self.y = y

    def __add__(self, total: Tensor) -> tuple[Tensor, Tensor]:
        return self.y, total


class Modulated(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, 1e-6, elementwise_affine=False)

    def forward(self, x: Tensor, branch: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
        total = x + gate * branch
        y = self.norm(total) * (1 + scale) + shift
        return Beside(y) + total


class Grouped(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(x))


class Case(NamedTuple):
    """A rotary shape is batch, length, heads of q, heads of k and the head's size."""

    kind: str
    shape: tuple[int, ...]

    def module(self) -> nn.Module:
        made: nn.Module
        if "rotary" in self.kind:
            made = Rotary(self.shape[-1], "norm" in self.kind)
        elif "GLU" in self.kind:
            made = Gated(nn.SiLU() if self.kind == "SwiGLU" else nn.GELU("tanh"))
        else:
            made = (
                Modulated(self.shape[-1]) if self.kind == "modulation" else Grouped(self.shape[1])
            )
        return made.to("cuda", BF16)

    def ours(self, module: nn.Module) -> nn.Module:
        model = nn.Sequential(copy.deepcopy(module), nn.LayerNorm(8))
        return normswap.patch(model, kernel="triton")[0]

    def inputs(self) -> list[Tensor]:
        def random(*shape: int, trains: bool = True) -> Tensor:
            return torch.randn(shape, dtype=BF16, device="cuda").requires_grad_(trains)

        if "rotary" in self.kind:
            batch, length, *heads, size = self.shape
            tables = [random(1, length, size, trains=False) for _ in range(2)]
            return [*[random(batch, length, count, size) for count in heads], *tables]
        if self.kind == "modulation":
            small = [random(self.shape[0], 1, self.shape[-1]) for _ in range(3)]
            return [random(*self.shape), random(*self.shape), *small]
        if "last" in self.kind:
            return [
                random(*self.shape).detach().to(memory_format=torch.channels_last).requires_grad_()
            ]
        return [random(*self.shape) for _ in range(1 + ("GLU" in self.kind))]

    def floor(
        self, inputs: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> list[Callable[[], Any]]:
        """Element-wise passes that read and write as many bytes as this case must."""
        flat = [t.detach().as_strided((t.numel(),), (1,)) for t in (*inputs[:2], *gradients)]
        x, dy = flat[0], flat[-len(gradients)]
        if "rotary" in self.kind:
            q, k, dq, dk = flat
            back = [lambda: q + dq, lambda: k + dk] if "norm" in self.kind else [dq.neg, dk.neg]
            return [q.neg, k.neg, *back]
        if "GLU" in self.kind:
            return [lambda: x + flat[1], lambda: x + dy, flat[1].neg]
        if self.kind == "modulation":
            return [x.neg, flat[1].neg, lambda: x + dy, lambda: flat[1] + flat[3]]
        fits = math.prod(self.shape[1:]) // 32 * BF16.itemsize <= ON_CHIP
        return [x.neg, lambda: x + dy] if fits else [lambda: x + dy, lambda: x + dy, x.neg]


_IMAGES = [(8, 128, 256, 256), (8, 512, 64, 64), (16, 320, 64, 64), (16, 1280, 16, 16)]
CASES = [
    Case("rotary", (4, 2048, 32, 8, 64)),
    *[Case("norm + rotary", s) for s in ((4, 2048, 16, 8, 128), (4, 2048, 4, 1, 256))],
    *[Case("SwiGLU", (8192, width)) for width in (3072, 12288)],
    Case("GeGLU", (8192, 6912)),
    *[Case("modulation", shape) for shape in ((4, 4096, 1536), (2, 4096, 3072))],
    *[Case(kind, s) for kind in ("GroupNorm + SiLU", "the same, channels last") for s in _IMAGES],
]


def prepare(case: Any, has_peers: bool = True) -> Callable[[], dict[str, Any]]:
    """`case` has the methods of a `Case`."""
    module = case.module()
    functions = {"ours": case.ours(module), "stock": module}
    if has_peers:
        functions["compiled"] = torch.compile(module, dynamic=False)
    if has_peers and hasattr(module, "liger"):
        functions["liger"] = module.liger

    def outputs(function: Any, inputs: list[Tensor]) -> Sequence[Tensor]:
        return result if isinstance(result := function(*inputs), tuple) else (result,)

    def steps(count: int) -> dict[str, Callable[[], Any]]:
        sets = [case.inputs() for _ in range(count)]
        gradients = [[torch.randn_like(y) for y in outputs(module, inputs)] for inputs in sets]

        def step(function: Any) -> Any:
            # All forwards come first, as in a model, so no backward finds its input in the cache.
            results = [outputs(function, inputs) for inputs in sets]
            parameters = list(getattr(function, "parameters", module.parameters)())
            return [
                torch.autograd.grad(
                    ys, [t for t in (*xs, *parameters) if t.requires_grad], dys, allow_unused=True
                )
                for ys, xs, dys in zip(results, sets, gradients, strict=True)
            ]

        def floor() -> Any:
            passes = [case.floor(xs, dys) for xs, dys in zip(sets, gradients, strict=True)]
            return [run() for column in zip(*passes, strict=True) for run in column]

        return {"floor": floor, **{name: lambda f=f: step(f) for name, f in functions.items()}}

    for step in steps(1).values():
        step()

    def measure() -> dict[str, Any]:
        count = min(max(2, math.ceil(2**27 / case.inputs()[0].nbytes)), MOST_SETS)
        return beside_floor(case._asdict(), steps(count), count)

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases, such as 'rotary|GLU'")
    pattern = parser.parse_args().only
    for row in parallel.run(prepare, [c for c in CASES if re.search(pattern, str(c))]):
        store.update("fusions", row, Case._fields)


if __name__ == "__main__":
    main()
