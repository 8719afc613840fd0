"""Host time per call: forward plus backward through a chain of 50 modules on a 64×1024 tensor."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import normswap
from benchmarks import baseline, cases, store
from normswap.cli import timing

CHAIN, SHAPE, ROUNDS = 50, (64, 1024), 84


class Wrapped(nn.Module):
    def __init__(self, function: Callable[..., Tensor], has_bias: bool) -> None:
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(SHAPE[1]))
        self.bias = nn.Parameter(torch.zeros(SHAPE[1])) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = self.bias
        return (
            self.function(x, self.weight) if bias is None else self.function(x, self.weight, bias)
        )


def measure(kind: str, has_peers: bool) -> dict[str, Any]:
    centered, width = kind == "layer", SHAPE[1]
    stock = functools.partial(nn.LayerNorm if centered else nn.RMSNorm, width, cases.EPS)
    layer = normswap.FusedLayerNorm if centered else normswap.FusedRMSNorm
    plain = cases.aten_norm if centered else cases.eager_rms
    makers = {
        "aten": stock,
        "ours": lambda: normswap.patch(stock(), kernel="triton"),
        "ours, as a layer": lambda: layer(width, cases.EPS, kernel="triton"),
        "ours, auto": lambda: normswap.patch(stock()),
    }
    if before := baseline.package():
        makers["before"] = lambda: before.patch(stock(), kernel="triton")
        makers["before, auto"] = lambda: before.patch(stock())
    if has_peers:
        makers["liger"] = lambda: Wrapped(cases.liger_norm, centered)
        makers["compiled"] = lambda: Wrapped(torch.compile(plain), centered)
    if has_peers and not centered:
        makers["eager"] = lambda: Wrapped(plain, centered)
    x = torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)

    def step(chain: nn.Module, sources: list[Tensor]) -> None:
        torch.autograd.grad(chain(x), sources, dy)

    chains = {n: nn.Sequential(*[make() for _ in range(CHAIN)]).to(x) for n, make in makers.items()}
    steps = {n: functools.partial(step, c, [x, *c.parameters()]) for n, c in chains.items()}
    timing.interleaved(steps, 3)
    times = {
        name: round(1e6 * t / CHAIN, 1) for name, t in timing.interleaved(steps, ROUNDS).items()
    }
    row = {"kind": kind, "microseconds": times}
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="leave out Liger and compile")
    options = parser.parse_args()
    store.save("host", [measure(kind, not options.no_peers) for kind in ("rms", "layer")])


if __name__ == "__main__":
    main()
