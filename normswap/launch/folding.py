"""The arguments of a kernel that works on rows."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import triton

from normswap import spec as stages
from normswap.kernels.access import Sizes
from normswap.kernels.jit import static
from normswap.kernels.resident import resident_backward, resident_forward
from normswap.kernels.streamed import streamed_backward, streamed_forward
from normswap.launch import links, tiles
from normswap.launch.compile import TRITON_DTYPES, Integer, Launch, Pointer
from normswap.launch.geometry import Across, across, merge, split_axis
from normswap.launch.links import GRADIENTS, IO, Gradient
from normswap.layout import TensorMeta, TensorMetas
from normswap.spec import PER, Per, Spec

MAX_ROWS = 2**31 - 2**24
"""Row numbers are 32-bit, with room for the last tiles to overhang. Offsets are 64-bit."""
MAX_GROUPS = 2**16 - 1

_PER_ROW = ("quant_scale", "mean", "rstd")
_UNSTRIDED = ("partials", *[name for name, per in PER.items() if per is Per.CALL])
_ANGLES = tuple(name for name, per in PER.items() if per is Per.TABLE)
_LONGEST_ROW = 1024


class Strides(NamedTuple):
    group: int
    column: int
    levels: list[int]


@dataclasses.dataclass(frozen=True)
class RowConstants:
    """All that a kernel is specialised on, besides its tensors' dtypes and alignment.

    `kernels/access.py` explains the tile's, `tiles.Tile` the loop's, and the spec the others.
    `divisor` turns a row's sum into its mean, or is one for a norm to unit length.
    """

    backward: bool
    prologue: Any
    epilogue: Any
    width: int
    grouped: bool
    transposed: bool
    unzips: bool
    rows: Any
    adjacent_rows: Any
    columns: Any
    run: Any
    pieces: Any
    held: Any
    depth: int
    reloads: bool
    sums: int
    wide: Any
    precise: bool
    normalizes: bool
    centered: bool
    clamps: bool
    divisor: int
    fills_padding: bool
    scaling: str
    quant_dtype: Any
    rounding: str
    fake: bool


class Folded:
    """The tensors of one launch, seen as groups of rows of `width` columns.

    Args:
        x: the input, which a backward may not have among its `views`.
        views: each tensor, broadcast to the input's shape.
        shared: the operands that are the same for all rows of a group.
        gradients: for a backward, what becomes of each operand's gradient.
        sample_axis: an axis of rows that takes the place of the groups.
    """

    def __init__(
        self,
        spec: Spec,
        x: TensorMeta,
        views: TensorMetas,
        shared: Sequence[str],
        gradients: Mapping[str, Gradient] | None = None,
        sample_axis: int | None = None,
    ) -> None:
        self.dtype = spec.residual_dtype or x.dtype
        self.backward, self.gradients = gradients is not None, gradients or {}
        self.sums = list(self.gradients.values()).count("summed")
        self.views, self.shared = views, shared
        strided = {name: view for name, view in views.items() if name not in _UNSTRIDED}
        order = x.order
        if spec.normalize is None and spec.rotation is None:
            # Any row will do. A power of two needs no padding, and few widths compile few kernels.
            (axis,), inner = spec.axes, math.gcd(x.shape[spec.axes[0]], _LONGEST_ROW)
            strided = {name: split_axis(view, axis, inner) for name, view in strided.items()}
            x, order = split_axis(x, axis, inner), tuple(a + (a > axis) for a in order)
            spec = dataclasses.replace(spec, axes=(axis + 1,))
        self.spec, self.width = spec, spec.width(x.shape)
        self.groups = spec.groups if sample_axis is None else x.shape[sample_axis]

        row_axes = [axis for axis in order if axis not in (*spec.axes, sample_axis)]
        self.sizes, levels = merge(x.shape, row_axes, [view.strides for view in strided.values()])
        self.rows = math.prod(self.sizes)
        if self.rows > MAX_ROWS or self.groups > MAX_GROUPS:
            raise NotImplementedError(f"a launch covers {MAX_ROWS} rows of {MAX_GROUPS} groups")
        self.strides: dict[str, Strides] = {}
        for (name, view), level in zip(strided.items(), levels, strict=True):
            steps = (
                Across(0, view.strides[-1]) if name in (*_PER_ROW, *_ANGLES) else across(spec, view)
            )
            if steps is None:
                raise NotImplementedError(f"`{name}` is broadcast within a row")
            group = steps.group if sample_axis is None else view.strides[sample_axis]
            self.strides[name] = Strides(group, steps.column, level)
        self.full = [name for name in strided if name not in (*_PER_ROW, *shared)]
        self.transposed = [
            name
            for name in self.full
            if self.strides[name].column > 1 and self.strides[name].levels[-1] == 1
        ]
        self.vector = self._vector()

    def _vector(self) -> int:
        """Elements per access: the same for all tensors, so that they share a register layout."""
        numbers = [16 // max(self.views[name].dtype.itemsize for name in self.full)]
        numbers += [self.spec.rotation.run] if self.spec.rotation else []
        for name in self.full:
            view, (group, column, levels) = self.views[name], self.strides[name]
            numbers += [view.misalignment // view.dtype.itemsize, group]
            if name in self.transposed:
                numbers += [column, *levels[:-1], self.sizes[-1]]
            else:
                numbers += [self.width, *levels]
        return math.gcd(*numbers)

    def problem(self) -> tiles.Problem:
        spec, views = self.spec, self.views
        written = ("y", *[GRADIENTS[name] for name in PER if name in GRADIENTS])
        written += () if self.backward else ("residual_out",)
        live = 1 + ("dresidual_out" in views if self.backward else "residual_out" in views)
        live += sum(stage.registers for stage in spec.stages)
        if self.backward:
            keeps_input = any(stage.reads_value for stage in spec.prologue) or any(
                "x" in stage.operands for stage in spec.epilogue
            )
            live += 1 + self.sums + keeps_input
        columns = pieces = 0
        if rotation := spec.rotation:
            columns = rotation.run * tiles.power_of_two(self.width // rotation.head)
            pieces = rotation.head // rotation.run
        return tiles.Problem(
            width=self.width,
            backward=self.backward,
            vector=self.vector,
            loaded=sum(views[name].dtype.itemsize for name in self.full if name not in written),
            live=live * (2 if self.dtype == torch.float64 else 1),
            transposed=bool(self.transposed),
            centered=spec.normalize is not None and spec.normalize.centered,
            parameter_bytes=sum(views[name].dtype.itemsize for name in self.shared),
            cached=sum(views[name].dtype.itemsize for name in _ANGLES if name in views),
            columns=columns or (0 if spec.normalize else self.width),
            pieces=pieces,
            reduces=bool(spec.normalize or self.sums),
        )

    def launch(self, tile: tiles.Tile, programs: int, steps: int = 1) -> Launch:
        if tile.streamed and self.spec.rotation:
            raise NotImplementedError("a rotated row must fit in registers")
        self.vector = min(self.vector, tile.vector)
        if self.backward:
            kernel = streamed_backward if tile.streamed else resident_backward
        else:
            kernel = streamed_forward if tile.streamed else resident_forward
        multiple = self.vector if self.transposed else 1
        levels = [Integer(size, 1, "i32") for size in self.sizes[:-1]]
        levels += [Integer(self.sizes[-1], multiple, "i32")]
        arguments = (
            IO._make(map(self._pointer, IO._fields)),
            IO._make(map(self._strides, IO._fields)),
            Sizes(Integer(self.rows, multiple, "i32"), tuple(levels), Integer(steps, type="i32")),
            links.numbers(self.spec),
            self._constants(tile),
        )
        # A fused multiply-add would skip a rounding of the sum that the caller gets.
        only_adds = all(
            isinstance(stage, stages.Round) or getattr(stage, "factor", None) == 1
            for stage in self.spec.prologue
        )
        fuse = self.backward or not self.spec.residual_dtype or only_adds
        return Launch(
            kernel, (programs, self.groups), arguments, tile.warps, (("enable_fp_fusion", fuse),)
        )

    def _pointer(self, name: str) -> Pointer | None:
        if (view := self.views.get(name)) is None:
            return None
        elements = self.vector if name in (*self.full, *self.shared, "partials") else 1
        return Pointer(
            name, view.dtype, math.gcd(view.misalignment, 16, elements * view.dtype.itemsize)
        )

    def _strides(self, name: str) -> tuple[Any, ...] | None:
        if name not in self.strides:
            return None
        group, column, levels = self.strides[name]
        vector = 1 if name in _PER_ROW else self.vector
        outer = Integer(group, math.gcd(group, vector)) if self.groups > 1 else 0
        # A constant zero saves its multiplication, and a constant one allows vectorised accesses.
        steps: list[Any] = [
            stride and Integer(stride, math.gcd(stride, vector)) for stride in levels
        ]
        # Flat, because Triton 3.6 loses a constant that is nested any deeper.
        record = links.record(("group", "column", *[f"level{i}" for i in range(len(steps))]))
        if name in self.transposed:
            return record(outer, Integer(column, vector), *steps[:-1], 1)
        return record(outer, 1 if column == 1 else Integer(column), *steps)

    def _constants(self, tile: tiles.Tile) -> RowConstants:
        spec, quant, norm = self.spec, self.spec.quant or links.NO_QUANT, self.spec.normalize
        rotation = spec.rotation
        pieces = (
            rotation.head // rotation.run if rotation else triton.cdiv(self.width, tile.columns)
        )
        linked = links.link(spec, self.views, self.shared, self.gradients)
        return RowConstants(
            backward=self.backward,
            prologue=linked.prologue,
            epilogue=linked.epilogue,
            width=self.width,
            grouped=self.groups > 1,
            transposed=bool(self.transposed),
            unzips=rotation is not None and rotation.pairing == "unzipped",
            rows=static(tile.rows),
            adjacent_rows=static(min(self.vector, tile.rows) if self.transposed else 1),
            columns=static(tile.columns),
            run=static(rotation.run if rotation else tile.columns),
            pieces=static(pieces),
            held=static(1 if tile.streamed else pieces),
            depth=tile.depth,
            reloads=tile.reloads_weight,
            sums=self.sums,
            wide=TRITON_DTYPES[spec.compute_dtype(self.dtype)],
            precise=self.dtype.itemsize > 2,
            normalizes=norm is not None,
            centered=norm is not None and norm.centered,
            clamps=norm is not None and norm.clamps,
            divisor=1 if norm is not None and norm.to_unit_length else self.width,
            fills_padding=not all(stage.keeps_zero for stage in spec.prologue),
            scaling=quant.scaling,
            quant_dtype=TRITON_DTYPES[quant.dtype],
            rounding=quant.rounding,
            fake=quant.fake,
        )
