"""Turning a spec and the tensors' layouts into a norm kernel's arguments."""

from __future__ import annotations

import math
from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from normswap.kernels.resident import norm_backward, norm_forward, sum_partials
from normswap.kernels.streamed import streamed_backward, streamed_forward
from normswap.launch import tiles
from normswap.launch.compile import TRITON_DTYPES, Card, Integer, Launch, Pointer, static
from normswap.launch.geometry import column_strides, merge
from normswap.layout import View
from normswap.spec import NormSpec, Quantizer

ForwardIO = namedtuple(
    "ForwardIO",
    "x weight bias residual gate input_bias fixed_scale seed y total copy scale mean spread",
)
BackwardIO = namedtuple(
    "BackwardIO",
    "dy dcopy0 dcopy1 dcopy2 dcopy3 dtotal h weight bias gate fixed_scale seed"
    " dx dresidual dgate partials",
)
PARAMETERS = ("weight", "bias", "input_bias")
PER_ROW = ("scale", "mean", "spread")
UNSTRIDED = (*PARAMETERS, "fixed_scale", "seed", "partials")
_WRITTEN = ("y", "total", "copy", "dx", "dresidual", "dgate")
_NO_QUANT = Quantizer(torch.int8, "none", 1.0, 0.0, 0.0)  # type: ignore[arg-type]


class Given(NamedTuple):
    """The numbers that can change without a new compilation."""

    eps: float
    residual_scale: float
    keep_scale: float
    drop_below: Integer
    factor: float
    low: float
    high: float
    steps: Integer


@dataclass(frozen=True)
class Constants:
    """All that a kernel is specialised on, besides its tensors' dtypes and alignment."""

    backward: bool
    width: int
    grouped: bool
    transposed: bool
    rows: Any
    adjacent_rows: Any
    columns: Any
    pieces: Any
    stages: int
    wide: Any
    precise: bool
    centered: bool
    weight_offset: float
    gate: str
    activation: str
    round_normed: Any
    round_weight: Any
    scales_residual: bool
    scaling: str
    quant_dtype: Any
    rounding: str
    fake: bool
    sums: tuple[bool, ...]
    reloads_weight: bool


class Folded:
    """The tensors of one launch, seen as rows of `width` columns."""

    def __init__(self, spec: NormSpec, io: Any, order: Sequence[int]) -> None:
        self.spec, self.io = spec, io
        self.backward = isinstance(io, BackwardIO)
        self.source: View = io.h if self.backward else io.x
        self.width = spec.width(self.source.shape)
        views = {name: v for name, v in io._asdict().items() if v and name not in UNSTRIDED}
        row_axes = [axis for axis in order if axis not in spec.axes]
        self.sizes, levels = merge(self.source.shape, row_axes, [v.strides for v in views.values()])
        self.rows = math.prod(self.sizes)
        self.strides: dict[str, tuple[int, ...]] = {}
        for (name, view), level in zip(views.items(), levels, strict=True):
            across = (0, 0) if name in PER_ROW else column_strides(spec, view)
            assert across is not None, f"{name} should have been made contiguous"
            self.strides[name] = (*across, *level)
        self.full = {name: view for name, view in views.items() if name not in PER_ROW}
        self.transposed = [
            name for name in self.full if self.strides[name][1] > 1 and self.strides[name][-1] == 1
        ]
        self.vector = self._vector()

    def _vector(self) -> int:
        """Elements per access: the same for all tensors, so that they share a register layout."""
        numbers = [16 // max(view.dtype.itemsize for view in self.full.values())]
        for name, view in self.full.items():
            group, column, *levels = self.strides[name]
            numbers += [view.misalignment // view.dtype.itemsize, group]
            if name in self.transposed:
                numbers += [column, *levels[:-1], self.sizes[-1]]
            else:
                numbers += [self.width, *levels]
        return math.gcd(*numbers)

    def problem(self, sums: Sequence[bool] = ()) -> tiles.Problem:
        spec = self.spec
        read = [view for name, view in self.full.items() if name not in _WRITTEN]
        has_sum = bool(self.io.dtotal if self.backward else self.io.total)
        live = 1 + bool(self.io.weight) + has_sum + (spec.gate != "none") + bool(spec.dropout)
        if self.backward:
            live += 1 + sum(sums) + (spec.gate in ("before", "self"))
        if self.source.dtype == torch.float64:
            live *= 2
        loaded = sum(view.dtype.itemsize for view in read)
        parameters = [self.io.weight, self.io.bias if spec.gate != "none" or spec.quant else None]
        return tiles.Problem(
            width=self.width,
            backward=self.backward,
            vector=self.vector,
            loaded=loaded,
            live=live,
            transposed=bool(self.transposed),
            centered=spec.centered,
            parameter_bytes=sum(view.dtype.itemsize for view in parameters if view),
        )

    def launch(
        self, tile: tiles.Tile, programs: int, steps: int = 1, sums: Sequence[bool] = ()
    ) -> Launch:
        spec, io = self.spec, self.io
        self.vector = min(self.vector, tile.vector)
        if self.backward:
            kernel = streamed_backward if tile.streamed else norm_backward
        else:
            kernel = streamed_forward if tile.streamed else norm_forward
        multiple = self.vector if self.transposed else 1
        sizes = [Integer(self.rows, multiple, "i32")]
        sizes += [Integer(size, 1, "i32") for size in self.sizes[:-1]]
        sizes += [Integer(self.sizes[-1], multiple, "i32")]
        arguments = (
            type(io)(*[view and self._pointer(name, view) for name, view in io._asdict().items()]),
            type(io)(*[self._strides(name) for name in io._fields]),
            tuple(sizes),
            _given(spec, steps),
            self._constants(tile, sums),
        )
        # A fused multiply-add would skip the rounding that PyTorch does before the residual add.
        fuse = self.backward or (spec.residual_scale == 1 and not spec.dropout)
        options = (("enable_fp_fusion", fuse),)
        return Launch(kernel, (programs, spec.groups), arguments, tile.warps, options)

    def _pointer(self, name: str, view: View) -> Pointer:
        elements = self.vector if name in self.full or name in (*PARAMETERS, "partials") else 1
        return Pointer(view.dtype, math.gcd(view.misalignment, 16, elements * view.dtype.itemsize))

    def _strides(self, name: str) -> tuple[Any, ...] | None:
        strides = self.strides.get(name)
        if strides is None:
            return None
        if name in PER_ROW:
            return tuple(Integer(stride) for stride in strides)
        group, column, *levels = [Integer(stride, self.vector) for stride in strides]
        if name in self.transposed:
            return (group, column, *levels[:-1], 1)
        return (group, 1 if column.value == 1 else Integer(column.value), *levels)

    def _constants(self, tile: tiles.Tile, sums: Sequence[bool]) -> Constants:
        spec, quant = self.spec, self.spec.quant or _NO_QUANT
        dtype = (self.source if self.backward else self.io.total or self.source).dtype
        return Constants(
            backward=self.backward,
            width=self.width,
            grouped=spec.groups > 1,
            transposed=bool(self.transposed),
            rows=static(tile.rows),
            adjacent_rows=static(min(self.vector, tile.rows) if self.transposed else 1),
            columns=static(tile.columns),
            pieces=static(-(-self.width // tile.columns)),
            stages=tile.stages,
            wide=TRITON_DTYPES[torch.promote_types(dtype, torch.float32)],
            precise=dtype.itemsize > 2,
            centered=spec.centered,
            weight_offset=spec.weight_offset,
            gate=spec.gate,
            activation=spec.activation,
            round_normed=spec.round_normed and TRITON_DTYPES[spec.round_normed],
            round_weight=spec.round_weight and TRITON_DTYPES[spec.round_weight],
            scales_residual=spec.residual_scale != 1,
            scaling=quant.scaling,
            quant_dtype=TRITON_DTYPES[quant.dtype],
            rounding=quant.rounding,
            fake=quant.fake,
            sums=tuple(sums),
            reloads_weight=tile.reloads_weight,
        )


def _given(spec: NormSpec, steps: int) -> Given:
    quant = spec.quant or _NO_QUANT
    return Given(
        eps=float(spec.eps),
        residual_scale=float(spec.residual_scale),
        keep_scale=spec.keep_scale,
        drop_below=Integer(round(spec.dropout * 2**30), type="i32"),
        factor=float(quant.factor),
        low=float(quant.low),
        high=float(quant.high),
        steps=Integer(steps, type="i32"),
    )


def sum_launch(gradients: Sequence[View | None], partials: View, limit: int, card: Card) -> Launch:
    """Adds up `partials`, which never has more than `limit` programs' shares."""
    programs, _, width = partials.shape
    rows = tiles.power_of_two(limit)
    columns = 4096 if card.target is None else max(2048 // rows, 8)
    arguments = (
        tuple(view and Pointer(view.dtype) for view in (*gradients, partials)),
        Integer(programs, type="i32"),
        Integer(width, math.gcd(width, 4), "i32"),
        rows,
        columns,
    )
    return Launch(sum_partials, (-(-width // columns), 1), arguments, 4 if rows <= 256 else 8)
