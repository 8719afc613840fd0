"""What GroupNorm's kernels read, write and launch, in each direction."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import triton

from normswap.kernels import groups as kernels
from normswap.kernels.channels import Sizes, Strides
from normswap.kernels.jit import static
from normswap.launch import links
from normswap.launch.compile import TRITON_DTYPES, DeviceProperties, Integer, Launch, Pointer
from normswap.launch.description import Description
from normswap.launch.geometry import is_flat, merge
from normswap.launch.links import GRADIENTS, IO, Gradient
from normswap.launch.tiles import power_of_two
from normswap.layout import TensorMeta, TensorMetas
from normswap.spec import PER, Per, Spec

_WIDTHS = (64, 256, 1024, 4096)
_LONGEST_WHOLE_GROUP = 2**17
"""Bytes. One program reads a group twice, and all programs' groups should stay in the cache."""


class GroupTile(NamedTuple):
    """`rows` channels by `columns` positions. `whole`: one program takes all of a group's tiles."""

    rows: int
    columns: int
    warps: int
    whole: bool


@dataclasses.dataclass(frozen=True)
class GroupConstants:
    """All that a kernel is specialised on. The number of positions is not among it."""

    backward: bool
    epilogue: Any
    affine_stages: Any
    channels: Any
    group_size: Any
    channels_last: bool
    rows: Any
    columns: Any
    group_rows: Any
    chunk_columns: Any
    eviction: Any
    sums: int
    wide: Any
    precise: bool


def forward(spec: Spec, operands: TensorMetas, card: DeviceProperties) -> Description:
    result, x = Description(kept=("statistics",)), operands["x"]
    y = _writable(x, spec.layout, spec.out_dtype)
    if y.strides != x.dense(spec.layout).strides:
        result.rearranged["y"] = spec.layout
    result.writes["y"] = y
    problem = _Problem(spec, x, operands, None, result, card)
    result.writes["statistics"] = problem.scratch(problem.groups, 3)
    if problem.tile.whole:
        problem.launch(kernels.whole_forward, problem.groups)
    else:
        result.writes["shares"] = problem.shares()
        problem.launch(kernels.measure_tiles, problem.tiles)
        problem.launch(kernels.measure_groups, problem.groups, warps=4)
        problem.launch(kernels.normalize_tiles, problem.tiles)
    return result


def backward(
    spec: Spec,
    operands: TensorMetas,
    given: TensorMetas,
    wanted: Collection[str],
    card: DeviceProperties,
) -> Description:
    """`given` holds what was saved and the output's gradient. `wanted` names operands."""
    result, x = Description(), operands["x"]
    if "x" in wanted:
        result.writes["dx"] = _writable(x, x.order, x.dtype)
    summed = {name: operands[name].dense() for name in wanted if name != "x"}
    problem = _Problem(spec, x, given, dict.fromkeys(summed, "summed"), result, card)
    if summed:
        result.writes["partials"] = problem.scratch(x.shape[0], len(summed), x.shape[1])
    if problem.tile.whole:
        problem.launch(kernels.whole_backward, problem.groups)
    else:
        result.writes["shares"] = problem.shares()
        result.writes["coefficients"] = problem.scratch(problem.groups, 2)
        problem.launch(kernels.sum_tiles, problem.tiles)
        problem.launch(kernels.sum_groups, problem.groups, warps=4)
        if "x" in wanted:
            problem.launch(kernels.differentiate_tiles, problem.tiles)
    if summed:
        gradients = {GRADIENTS[name]: view for name, view in summed.items()}
        result.sum_partials(gradients, result.writes["partials"], max(x.shape[0], 64), card)
    return result


def choose(
    x: TensorMeta, group_size: int, transposes: bool, is_backward: bool, card: DeviceProperties
) -> GroupTile:
    """`transposes`: some tensor of the launch has its channels last."""
    samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
    # Few widths, so that images of many sizes compile few kernels.
    fitting = [n for n in _WIDTHS if -positions % n <= positions // 4]
    columns = max(fitting, default=_WIDTHS[0])
    if transposes:
        rows = min(power_of_two(channels), 64)
        return GroupTile(
            rows, min((4096 if is_backward else 8192) // rows, columns), 4, whole=False
        )
    fills_card = samples * channels // group_size >= card.processors
    if not fills_card or group_size * positions * x.dtype.itemsize > _LONGEST_WHOLE_GROUP:
        columns = min(columns, 2048)
        return GroupTile(min(2048 // columns, power_of_two(channels)), columns, 4, whole=False)
    # With large programs, few groups are in flight, and more of each is still in L2.
    tile_bytes, per_thread = (2**15, 8) if is_backward else (2**14, 16)
    rows = math.gcd(group_size, max(tile_bytes // x.dtype.itemsize // columns, 1))
    lanes = 32 if card.target is None else card.target.warp_size
    threads = min(rows * columns // per_thread, 1024)
    return GroupTile(rows, columns, max(threads // lanes, 2), whole=True)


def _position_stride(view: TensorMeta) -> int | None:
    sizes, (strides,) = merge(view.shape, range(2, len(view.shape)), [view.strides])
    return strides[0] if len(sizes) == 1 else None


def _writable(like: TensorMeta, order: tuple[int, ...] | None, dtype: torch.dtype) -> TensorMeta:
    view = like.dense(order, dtype)
    return like.dense(None, dtype) if _position_stride(view) is None else view


class _Problem:
    """The tensors of one direction, seen as [sample, channel, position]."""

    def __init__(
        self,
        spec: Spec,
        x: TensorMeta,
        inputs: TensorMetas,
        gradients: Mapping[str, Gradient] | None,
        result: Description,
        card: DeviceProperties,
    ) -> None:
        self.spec, self.x, self.gradients, self.result = spec, x, gradients, result
        self.inputs = dict(inputs)
        self.strides: dict[str, Strides] = {}
        for name, view in {**inputs, **result.writes}.items():
            is_parameter = PER.get(name) is Per.COLUMN
            is_full = not is_parameter and name != "statistics"
            if not (_position_stride(view) is not None if is_full else is_flat(view)):
                result.copies[name] = None
                view = self.inputs[name] = view.dense()
            if is_full:
                self.strides[name] = Strides(
                    view.strides[0], view.strides[1], _position_stride(view)
                )

        self.positions, self.group_size = math.prod(x.shape[2:]), x.shape[1] // spec.groups
        self.groups = x.shape[0] * spec.groups
        self.last = [name for name, s in self.strides.items() if s.channel == 1 != s.position]
        self.tile = choose(x, self.group_size, bool(self.last), gradients is not None, card)
        self.chunks = triton.cdiv(self.positions, self.tile.columns)
        self.tiles = x.shape[0] * triton.cdiv(x.shape[1], self.tile.rows) * self.chunks
        if (
            max(self.tiles, self.positions + self.tile.columns, 3 * x.shape[0] * x.shape[1])
            >= 2**31
        ):
            raise NotImplementedError("a launch covers fewer than 2³¹ tiles and positions")
        self.wide = spec.compute_dtype(x.dtype)

    def scratch(self, *shape: int) -> TensorMeta:
        return TensorMeta(shape, (), self.wide, self.x.device).dense()

    def shares(self) -> TensorMeta:
        return self.scratch(self.x.shape[0], self.chunks, self.x.shape[1], 2)

    def launch(self, kernel: Any, programs: int, warps: int = 0) -> None:
        views = self.inputs | self.result.writes
        pointers = {
            name: Pointer(name, view.dtype, math.gcd(view.misalignment, 16))
            for name, view in views.items()
        }
        strides = {
            name: Strides(*[1 if step == 1 else _integer(step, "i64") for step in steps])
            for name, steps in self.strides.items()
        }
        own_tiles = triton.cdiv(self.group_size, self.tile.rows) * self.chunks
        counts = [Integer(count, type="i32") for count in (self.chunks, own_tiles)]
        arguments = (
            IO._make(map(pointers.get, IO._fields)),
            IO._make(map(strides.get, IO._fields)),
            Sizes(_integer(self.positions, "i32"), *counts),
            links.numbers(self.spec),
            self._constants(),
        )
        self.result.launches.append(
            Launch(kernel, (programs, 1), arguments, warps or self.tile.warps)
        )

    def _constants(self) -> GroupConstants:
        spec, gradients, group_rows = self.spec, self.gradients or {}, power_of_two(self.group_size)
        parameters = [name for name in self.inputs if PER.get(name) is Per.COLUMN]
        affine = [position + 1 for position, stage in enumerate(spec.epilogue) if stage.operands]
        return GroupConstants(
            backward=self.gradients is not None,
            epilogue=links.link(spec, parameters, parameters, gradients).epilogue,
            affine_stages=static(max(affine, default=0)),
            channels=static(self.x.shape[1]),
            group_size=static(self.group_size),
            channels_last="x" in self.last,
            rows=static(self.tile.rows),
            columns=static(self.tile.columns),
            group_rows=static(group_rows),
            chunk_columns=static(max(1024 // group_rows, 1)),
            # Evict what is not read again, to keep the other groups in L2 for their second pass.
            eviction=static("evict_first" if self.tile.whole else ""),
            sums=len(gradients),
            wide=TRITON_DTYPES[self.wide],
            precise=self.x.dtype.itemsize > 2,
        )


def _integer(value: int, kind: str) -> Integer:
    return Integer(value, 8 if value % 8 == 0 else 1, kind)
