"""The launches of the experts' kernels. A new number of tokens compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from normswap.experts import kernels
from normswap.experts.gate import ExpertGate
from normswap.kernels.jit import static
from normswap.launch.compile import TRITON_DTYPES, Integer, Launch, Pointer


class IO(NamedTuple):
    out: Any = None
    x: Any = None
    more: Any = None
    bias: Any = None
    weights: Any = None
    y: Any = None
    more_y: Any = None
    dweights: Any = None
    order: Any = None
    place: Any = None
    experts: Any = None
    ends: Any = None


Dtypes = tuple[tuple[str, torch.dtype], ...]
"""The tensors that a call has, by their names in `IO`."""


class BlockSize(NamedTuple):
    """A program's tile: about `elements`, of which at most `columns` lie in one row."""

    elements: int
    columns: int
    warps: int


BLOCK_SIZES = {
    "spread": BlockSize(1024, 1024, 4),
    "collect": BlockSize(1024, 1024, 4),
    "gate": BlockSize(1024, 1024, 4),
    "gate_backward": BlockSize(1024, 1024, 4),
    "per_expert": BlockSize(4096, 1024, 4),
}


@dataclass(frozen=True)
class ExpertsConstants:
    width: Any
    rows: Any
    columns: Any
    choices: Any = None
    parts: Any = None
    layout: Any = None
    is_up_first: Any = None
    function: Any = None
    rounding: Any = None
    precise: Any = None


def columns_of(name: str, width: int) -> int:
    """The widest block that pads a row by less than an eighth, or by one narrow block."""
    columns = min(BLOCK_SIZES[name].columns, triton.next_power_of_2(width))
    while columns > 128 and -width % columns > width // 8:
        columns //= 2
    return columns


def blocks_in_row(name: str, width: int) -> int:
    return triton.cdiv(width, columns_of(name, width))


def _shape(name: str, width: int) -> tuple[int, int]:
    columns = columns_of(name, width)
    return max(1, BLOCK_SIZES[name].elements // columns), columns


def _arguments(
    name: str, dtypes: Dtypes, width: int, **constants: Any
) -> tuple[IO, ExpertsConstants, int]:
    """A kernel's first and last arguments, and the number of blocks in a row."""
    rows, columns = _shape(name, width)
    constants |= {"width": width, "rows": rows, "columns": columns}
    io = IO(**{key: Pointer(key, dtype) for key, dtype in dtypes})
    return (
        io,
        ExpertsConstants(**{k: static(v) for k, v in constants.items()}),
        blocks_in_row(name, width),
    )


def _launch(
    name: str, kernel: Any, dtypes: Dtypes, count: int, width: int, *numbers: Any, **constants: Any
) -> Launch:
    io, fixed, blocks = _arguments(name, dtypes, width, **constants)
    grid = (triton.cdiv(count, _shape(name, width)[0]) * blocks, 1)
    return Launch(kernel, grid, (io, Integer(count), *numbers, fixed), BLOCK_SIZES[name].warps)


def spread(dtypes: Dtypes, tokens: int, width: int, choices: int) -> Launch:
    return _launch("spread", kernels.spread_kernel, dtypes, tokens, width, choices=choices)


def collect(dtypes: Dtypes, tokens: int, width: int, choices: int) -> Launch:
    return _launch("collect", kernels.collect_kernel, dtypes, tokens, width, choices=choices)


def gate(dtypes: Dtypes, rows: int, width: int, formula: ExpertGate) -> Launch:
    """`width` is that of the gate's result."""
    given = dict(dtypes)
    # transformers rounds before a clamp or a ReLU. With an adapter, its rounding cannot be matched.
    is_rounded = formula.has_kink and "more" not in given
    return _launch(
        "gate_backward" if "y" in given else "gate",
        kernels.gate_kernel,
        dtypes,
        rows,
        width,
        formula.numbers,
        layout=formula.layout,
        is_up_first=formula.is_up_first,
        function=formula.function,
        rounding=TRITON_DTYPES[given["x"]] if is_rounded else None,
        precise=given["x"] is torch.float32,
    )


def per_expert(dtypes: Dtypes, experts: int, width: int, parts: int) -> Launch:
    io, constants, blocks = _arguments("per_expert", dtypes, width, parts=parts)
    grid, warps = (experts * parts * blocks, 1), BLOCK_SIZES["per_expert"].warps
    return Launch(kernels.per_expert_kernel, grid, (io, constants), warps)
