"""Times candidate tiles beside the one that is chosen, to check or refit the rules that choose."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks import cases, fusions, parallel
from normswap.launch import groups, tiles
from normswap.launch.compile import device_properties, load
from normswap.launch.plan import Bound, describe_backward, describe_forward
from normswap.layout import TensorMetas
from normswap.spec import DIFFERENTIABLE, Spec

EXTRA = [
    *[cases.Case("layer", "plain", shape) for shape in ((401408, 96), (100352, 192), (25088, 384))],
    *[cases.Case("rms", "plain", shape) for shape in ((65536, 256), (8192, 2560))],
    *[cases.Case("rms", "residual", shape) for shape in ((16384, 1024), (8192, 1152))],
]


def row_candidates(problem: tiles.Problem, chosen: tiles.Tile) -> Iterator[tiles.Tile]:
    width, is_tight = problem.width, problem.width > 8192 or problem.transposed
    for rows, columns, warps in itertools.product(*[[2**n for n in range(k)] for k in (8, 15, 6)]):
        pieces = problem.pieces or -(-width // columns)
        held = pieces * rows * columns / (32 * warps)
        if (
            columns == (problem.columns or columns)
            and 32 <= columns <= tiles.power_of_two(width)
            and (pieces == 1 or (pieces <= 9 and pieces * columns <= 1.34 * width))
            and 4 <= held / pieces <= 64
            and 8 <= held <= 72
            and held * problem.live <= min(200, 2048 / warps) * (1.6 if is_tight else 1)
            and 2 <= warps <= max(8, width // 256)
            and (rows >= 16 or not problem.transposed)
        ):
            yield chosen._replace(rows=rows, columns=columns, warps=warps, streamed=False)
    if problem.backward and problem.reduces:
        yield from (chosen._replace(depth=depth) for depth in (1, 2, 4))
        yield chosen._replace(reloads_weight=not chosen.reloads_weight)


def group_candidates(x: Any, group_size: int, transposes: bool) -> Iterator[groups.GroupTile]:
    sizes = itertools.product(
        (1, 2, 4, 8, 16, 32, 64, 128), (32, 64, 128, 256, 1024, 2048, 4096), (2, 4, 8, 16, 32)
    )
    for rows, columns, warps in sizes:
        if 8 <= rows * columns / (32 * warps) <= 64 and columns <= math.prod(x.shape[2:]):
            if (rows >= 32) if transposes else (columns >= 256 and rows * columns >= 1024):
                yield groups.GroupTile(rows, columns, warps, whole=False)
            if not transposes and columns >= 256 and group_size % rows == 0:
                yield groups.GroupTile(rows, columns, warps, whole=True)


def part_of(case: Any) -> tuple[Spec, TensorMetas]:
    """The first part of the plan that a case runs."""
    if isinstance(case, fusions.Case):
        result = case.ours(case.module())(*case.inputs())
    else:
        inputs = [case.tensor().requires_grad_() for _ in range(1 + case.has_second_input)]
        result = cases.ours(case, case.parameters())(*inputs)
    plan = (result[0] if isinstance(result, tuple) else result).grad_fn.plan
    return plan.spec, plan.operands


def prepare(job: tuple[Any, bool, int]) -> Callable[[], dict[str, Any]]:
    case, backward, limit = job
    (spec, operands), device = part_of(case), torch.device("cuda", 0)
    card, chooser, inputs = (
        device_properties(device),
        groups if spec.per_channel else tiles,
        operands,
    )
    if backward:
        forward = describe_forward(spec, operands, card)
        known, saved = operands | forward.writes, {*spec.saved, *forward.kept}
        inputs = {name: view for name, view in known.items() if name in saved}
        inputs |= {f"d{name}": known[name] for name in ("y", "residual_out") if name in known}

    def bind() -> tuple[Bound, list[int]]:
        """The bound launches, and the most registers that one uses and spills."""
        wanted = [name for name in DIFFERENTIABLE if name in operands]
        made = (
            describe_backward(spec, operands, inputs, wanted, card)
            if backward
            else describe_forward(spec, operands, card)
        )
        registers = max(load(launch.compile(card), card.index)[1:] for launch in made.launches)
        return Bound(made, inputs, device, card), list(registers)

    with mock.patch.object(chooser, "choose", wraps=chooser.choose) as spy:
        bind()
    arguments = spy.call_args.args
    chosen = chooser.choose(*arguments)
    options = list(
        group_candidates(*arguments[:3])
        if spec.per_channel
        else row_candidates(arguments[0], chosen)
    )
    options = [chosen, *random.Random(0).sample(options, min(limit, len(options)))]
    if backward and not spec.per_channel and arguments[0].reduces:
        counts = (1, 2, 3, 4, 6, 8, 12)
        options += [
            t._replace(programs=n) for t in options for n in counts if 4 <= n * t.warps <= 32
        ]

    bound = {}
    for tile in options:
        with mock.patch.object(chooser, "choose", return_value=tile):
            try:
                bound[tile] = bind()
            except Exception as error:
                print(case, tile, str(error)[:60])

    def measure() -> dict[str, Any]:
        count = max(2, 2**26 // math.prod(operands["x"].shape))
        sets = [_tensors(inputs) for _ in range(count)]
        timed = [
            [round(min(_time(run.run, sets) for _ in range(3)), 1), *map(int, tile), *registers]
            for tile, (run, registers) in bound.items()
        ]
        print(
            *case,
            "backward" if backward else "forward",
            "chosen",
            timed[0],
            "best",
            *sorted(timed)[:2],
            flush=True,
        )
        return {**case._asdict(), "backward": backward, "tiles": timed}

    return measure


def _tensors(views: TensorMetas) -> list[torch.Tensor]:
    return [view.empty().normal_() for view in views.values()]


def _time(run: Any, inputs: list[Any]) -> float:
    start, end = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    torch.cuda._sleep(800_000)  # The launches queue up behind this, which hides the host.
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
        (case, backward, options.candidates)
        for backward in (True, False)
        for case in [*cases.CASES, *EXTRA, *fusions.CASES]
        if not getattr(case, "quant", None) and re.search(options.only, str(case))
    ]
    options.output.write_text(json.dumps(list(parallel.run(prepare, jobs))))


if __name__ == "__main__":
    main()
