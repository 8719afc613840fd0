"""GPU time of one norm, forward plus backward, beside its peers and its copy floor."""

from __future__ import annotations

import argparse
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import baseline, cases, parallel, store
from benchmarks.cases import Case
from benchmarks.profiler import beside_floor


def floor(case: Case, inputs: list[Tensor], gradients: list[Tensor]) -> list[Callable[[], Any]]:
    """Element-wise passes that read and write as many bytes as this case must."""
    x, other, dy, dresidual_out = (
        inputs[0].detach(),
        inputs[-1].detach(),
        gradients[0],
        gradients[-1],
    )
    if case.quant:
        return [x.neg, lambda: other > 0]
    if case.variant == "residual":
        return [x.neg, other.neg, lambda: torch.addcmul(dy, dresidual_out, x)]
    if case.variant == "gate":
        return [lambda: x + other, dy.neg, lambda: x + other]
    return [x.neg, lambda: x + dy]


def prepare(case: Case, has_peers: bool) -> Callable[[], dict[str, Any]]:
    parameters = case.parameters()
    plain = cases.eager_rms if case.kind == "rms" else cases.aten_norm
    functions = {"ours": cases.ours(case, parameters)}
    if has_peers:
        functions |= {
            "aten": cases.composed(case, cases.aten_norm, parameters),
            "compiled": torch.compile(cases.composed(case, plain, parameters), dynamic=False),
            "liger": cases.composed(case, cases.liger_norm, parameters),
        }
    if (before := baseline.package()) and case.variant != "gate":
        functions["before"] = cases.ours(case, parameters, before)

    def steps(count: int) -> dict[str, Callable[[], Any]]:
        def tensors(two: bool) -> list[list[Tensor]]:
            return [[case.tensor() for _ in range(1 + two)] for _ in range(count)]

        inputs = [
            [t.requires_grad_(not case.quant) for t in ts] for ts in tensors(case.has_second_input)
        ]
        gradients = tensors(case.variant == "residual")

        def step(function: Any) -> Any:
            # All forwards come first, as in a model, so no backward finds its input in the cache.
            with torch.set_grad_enabled(not case.quant):
                outputs = [function(*xs) for xs in inputs]
            return case.quant or [
                torch.autograd.grad(out, [*xs, *parameters], dys)
                for out, xs, dys in zip(outputs, inputs, gradients, strict=True)
            ]

        def floor_step() -> Any:
            passes = [floor(case, xs, dys) for xs, dys in zip(inputs, gradients, strict=True)]
            return [run() for column in zip(*passes, strict=True) for run in column]

        return {"floor": floor_step, **{n: lambda f=f: step(f) for n, f in functions.items()}}

    for step in steps(1).values():
        step()

    def measure() -> dict[str, Any]:
        count = case.rotation()
        return beside_floor(case._asdict(), steps(count), count)

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases, such as 'gate|768'")
    parser.add_argument("--no-peers", action="store_true", help="one file per card and Triton")
    options = parser.parse_args()
    chosen = [case for case in cases.CASES if re.search(options.only, str(case))]
    for row in parallel.run(functools.partial(prepare, has_peers=not options.no_peers), chosen):
        store.update(store.per_platform("norm") if options.no_peers else "norm", row, Case._fields)


if __name__ == "__main__":
    main()
