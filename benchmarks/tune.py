"""Times candidate tiles beside the one that `tiles.choose` picks, to check or refit its rules."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import json
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import cases, parallel
from benchmarks.cases import Case
from normswap.launch import tiles
from normswap.launch.compile import card_of, load
from normswap.launch.plan import BackwardPlan, ForwardPlan
from normswap.launch.tiles import Problem, Tile
from normswap.layout import describe
from normswap.spec import Kernel, NormSpec, Quantizer

EXTRA = [
    Case("layer", "plain", (401408, 96)),
    Case("layer", "plain", (100352, 192)),
    Case("layer", "plain", (25088, 384)),
    Case("rms", "plain", (65536, 256)),
    Case("rms", "plain", (8192, 2560)),
    Case("rms", "residual", (16384, 1024)),
    Case("rms", "residual", (8192, 1152)),
    Case("layer", "autocast", (16384, 768)),
    Case("rms", "autocast", (8192, 1152)),
    Case("rms", "autocast", (8192, 2048)),
    Case("rms", "autocast", (8192, 4096)),
]


def candidates(problem: Problem) -> Iterator[Tile]:
    width, is_tight = problem.width, problem.width > 8192 or problem.transposed
    for rows, columns, warps in itertools.product(*[[2**n for n in range(k)] for k in (8, 15, 6)]):
        pieces = -(-width // columns)
        per_piece = rows * columns / (32 * warps)
        registers = pieces * per_piece * problem.live
        wasted = pieces * columns / width
        if (
            32 <= columns <= tiles.power_of_two(width)
            and (pieces == 1 or (pieces <= 9 and wasted <= 1.34))
            and (pieces % 2 == 1 or columns == 32 * problem.vector)
            and 4 <= per_piece <= 64
            and 8 <= pieces * per_piece <= 72
            and registers <= min(200, 2048 / warps) * (1.6 if is_tight else 1)
            and 2 <= warps <= max(8, width // 256)
            and (rows >= 16 or not problem.transposed)
        ):
            yield Tile(rows, columns, warps, 3)


def prepare(job: tuple[Case, bool, int]) -> Callable[[], dict[str, Any]]:
    case, backward, limit = job
    card, mixed = card_of(torch.device("cuda", 0)), case.variant == "autocast"
    wide = torch.float32 if mixed else case.dtype
    spec = NormSpec(case.kind != "rms", (1,), 1e-6, wide, copy_dtype=case.dtype if mixed else None)
    gate = "self" if case.kind == "swish" else "after" if case.variant == "gate" else "none"
    quant = case.quant and Quantizer(case.quant, "row", 1.0, -127, 127)
    spec = dataclasses.replace(spec, gate=gate, quant=quant)
    weight, bias = [*[p.detach().to(wide) for p in case.parameters()], None][:2]

    def tensors() -> list[list[Any]]:
        x, dy = case.tensor(), case.tensor()
        other = case.tensor().to(wide) if case.has_second_input or mixed else None
        residual, gate = (None, other) if case.variant == "gate" else (other, None)
        upstream = [None, dy, case.tensor()] if mixed else [dy, None, None]
        dtotal = None if residual is None else case.tensor().to(wide)
        saved = [x.to(wide), weight, bias, gate, None, None]
        return [
            [x, weight, bias, residual, gate, None, None, None],
            [*upstream, None, None, dtotal, *saved],
        ]

    views = [describe(inputs) for inputs in tensors()]

    def plan() -> tuple[Any, tuple[int, int]]:
        """The bound plan, and the registers that its kernel uses and spills."""
        forward = ForwardPlan(spec, views[0], card)
        made = BackwardPlan(forward, views[1], [True] * 6) if backward else forward
        registers = load(made.launches[0].compile(card), card.index)[1:]
        return made.bind() if backward else made.bind(Kernel.TRITON), registers

    with mock.patch.object(tiles, "choose", wraps=tiles.choose) as spy:
        plan()
    problem = spy.call_args.args[0]
    options = list(candidates(problem))
    options = [
        tiles.choose(problem, card),
        *random.Random(0).sample(options, min(limit, len(options))),
    ]
    if backward:
        options += [options[0]._replace(stages=stages) for stages in (1, 2, 4)]
    if problem.width > 8192:
        options += [tile._replace(reloads_weight=True) for tile in options]
    if problem.transposed:
        options += [tile._replace(vector=n) for tile in options for n in (2, 4)]

    plans = {}
    for option in options:
        counts = [n for n in (1, 2, 3, 4, 8) if 4 <= n * option.warps <= 32] if backward else [1]
        for tile in [option, *[option._replace(programs=n) for n in counts]]:
            with mock.patch.object(tiles, "choose", return_value=tile):
                try:
                    plans[tile] = plan()
                except Exception as error:
                    print(case, tile, str(error)[:60])
                    break

    def measure() -> dict[str, Any]:
        inputs = [tensors()[backward] for _ in range(case.rotation())]
        timed = []
        for tile, (run, registers) in plans.items():
            microseconds = min(_time(run, inputs) for _ in range(3))
            timed.append([round(microseconds, 1), *map(int, tile), *registers])
        print(*case, "backward" if backward else "forward", "chosen", timed[0], "best", min(timed))
        return {**case._asdict(), "problem": problem._asdict(), "tiles": timed}

    return measure


def _time(run: Any, inputs: list[Any]) -> float:
    start, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    torch.cuda._sleep(400_000)  # The launches queue up behind this, which hides the host.
    start.record()
    outputs = [run(tensors) for tensors in inputs]
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / len(outputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON file for every timing")
    parser.add_argument("--candidates", type=int, default=16, help="at most, per case")
    parser.add_argument("--only", default="", help="a pattern for the cases, such as 'gate|768'")
    options = parser.parse_args()
    jobs = [
        (case, backward, options.candidates if backward else options.candidates * 3 // 4)
        for backward in (True, False)
        for case in [*cases.CASES, *EXTRA]
        if not (backward and case.quant)
        and case.variant != "fp8"
        and re.search(options.only, str(case))
    ]
    options.output.write_text(json.dumps(list(parallel.run(prepare, jobs))))


if __name__ == "__main__":
    main()
