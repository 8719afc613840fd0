"""GPU time of each public layer and each fusion, on a small and a large input of untuned sizes."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import normswap
from benchmarks import fusions, parallel, store
from benchmarks.fusions import BF16
from benchmarks.profiler import beside_floor
from normswap import elementwise


class SwishLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x).sigmoid()


_LAYERS: dict[str, tuple[Any, Any]] = {
    "LayerNorm": (nn.LayerNorm, normswap.FusedLayerNorm),
    "RMSNorm": (nn.RMSNorm, normswap.FusedRMSNorm),
    "SwishLayerNorm": (SwishLayerNorm, normswap.SwishLayerNorm),
    "GroupNorm": (nn.GroupNorm, normswap.FusedGroupNorm),
}
"""Stock's and ours, which launches the same kernels as its function in `normswap.functional`."""


class Layer(NamedTuple):
    kind: str
    shape: tuple[int, ...]

    def _build(self, layer: Any, **options: Any) -> nn.Module:
        sizes = (32, self.shape[1]) if self.kind == "GroupNorm" else (self.shape[1],)
        return layer(*sizes, **options).to("cuda", BF16)

    def module(self) -> nn.Module:
        return self._build(_LAYERS[self.kind][0])

    def ours(self, module: nn.Module) -> nn.Module:
        return self._build(_LAYERS[self.kind][1], kernel="triton")

    def inputs(self) -> list[Tensor]:
        return [torch.randn(self.shape, dtype=BF16, device="cuda", requires_grad=True)]

    def floor(self, inputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Any]:
        x = inputs[0].detach()
        return [x.neg, lambda: x + gradients[0]]


class Function(NamedTuple):
    """One of `normswap.elementwise`, which is timed without a backward."""

    kind: str
    shape: tuple[int, ...]


_SHAPES = {
    **dict.fromkeys(("LayerNorm", "RMSNorm", "SwishLayerNorm"), ((333, 896), (23001, 2880))),
    "GroupNorm": ((2, 192, 24, 40), (5, 384, 136, 200)),
    **dict.fromkeys(("normal", "logit_"), ((333, 896), (23001, 2880))),
    "rotary": ((1, 333, 14, 2, 64), (3, 5001, 28, 4, 96)),
    "norm + rotary": ((1, 333, 12, 4, 64), (3, 5001, 40, 8, 128)),
    **dict.fromkeys(("SwiGLU", "GeGLU"), ((333, 4864), (7001, 18944))),
    "modulation": ((3, 111, 1152), (3, 7001, 2432)),
    "GroupNorm + SiLU": ((2, 192, 24, 40), (5, 384, 136, 200)),
    "the same, channels last": ((2, 192, 24, 40), (5, 384, 136, 200)),
}
CASES = [
    (Layer if kind in _LAYERS else Function if hasattr(elementwise, kind) else fusions.Case)(
        kind, shape
    )
    for kind, shapes in _SHAPES.items()
    for shape in shapes
]


def prepare(case: Any) -> Callable[[], dict[str, Any]]:
    if not isinstance(case, Function):
        return fusions.prepare(case, has_peers=False)
    x = torch.rand(case.shape, dtype=BF16, device="cuda")
    steps: dict[str, Any] = {"floor": x.neg}
    if case.kind == "normal":
        steps["ours"] = lambda: elementwise.normal(x, 2.0, kernel="triton")
        steps["stock"] = lambda: torch.normal(x, 2.0)
    else:
        steps["ours"] = lambda: elementwise.logit_(x, 1e-3, kernel="triton")
        steps["stock"] = lambda: x.logit_(1e-3)
    steps["ours"]()
    return lambda: beside_floor(case._asdict(), steps, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases, such as 'rotary|GLU'")
    pattern = parser.parse_args().only
    cases = [case for case in CASES if re.search(pattern, str(case))]
    # Each worker starts the profiler in its turn, which takes seconds.
    for row in parallel.run(prepare, cases, workers=4):
        store.update("untuned", row, Layer._fields)


if __name__ == "__main__":
    main()
