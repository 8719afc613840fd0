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


_WIDEST_BLOCK = 1024
_ELEMENTS, _ELEMENTS_PER_EXPERT = 1024, 4096
"""About how many a program takes at a time: in most kernels, and in the sum for each expert."""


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


def _columns(width: int) -> int:
    """The widest block that pads a row by less than an eighth, or by one narrow block."""
    columns = min(_WIDEST_BLOCK, triton.next_power_of_2(width))
    while columns > 128 and -width % columns > width // 8:
        columns //= 2
    return columns


def blocks_in_row(width: int) -> int:
    return triton.cdiv(width, _columns(width))


def _pointers(dtypes: Dtypes) -> IO:
    return IO(**{name: Pointer(name, dtype) for name, dtype in dtypes})


def _constants(width: int, rows: int, **others: Any) -> ExpertsConstants:
    fields = {"width": width, "rows": rows, "columns": _columns(width), **others}
    return ExpertsConstants(**{name: static(value) for name, value in fields.items()})


def _launch(
    kernel: Any, dtypes: Dtypes, count: int, width: int, *numbers: Any, **constants: Any
) -> Launch:
    rows = _ELEMENTS // _columns(width)
    arguments = (_pointers(dtypes), Integer(count), *numbers, _constants(width, rows, **constants))
    return Launch(kernel, (triton.cdiv(count, rows) * blocks_in_row(width), 1), arguments)


def spread(dtypes: Dtypes, tokens: int, width: int, choices: int) -> Launch:
    return _launch(kernels.spread_kernel, dtypes, tokens, width, choices=choices)


def collect(dtypes: Dtypes, tokens: int, width: int, choices: int) -> Launch:
    return _launch(kernels.collect_kernel, dtypes, tokens, width, choices=choices)


def gate(dtypes: Dtypes, rows: int, width: int, formula: ExpertGate) -> Launch:
    """`width` is that of the gate's result."""
    given = dict(dtypes)
    # transformers rounds before a clamp or a ReLU. With an adapter, its rounding cannot be matched.
    is_rounded = formula.has_kink and "more" not in given
    return _launch(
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
    constants = _constants(width, _ELEMENTS_PER_EXPERT // _columns(width), parts=parts)
    grid = (experts * parts * blocks_in_row(width), 1)
    return Launch(kernels.per_expert_kernel, grid, (_pointers(dtypes), constants))
