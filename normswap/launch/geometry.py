"""Folding strided tensors of one shape into rows, groups and columns, without copying them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from normswap.layout import TensorMeta, dense_strides
from normswap.spec import PER, Per, Spec


class Levels(NamedTuple):
    """The sizes of some merged axes, and each tensor's strides over them."""

    sizes: list[int]
    strides: list[list[int]]


class Across(NamedTuple):
    """The strides from group to group and from column to column."""

    group: int
    column: int


def merge(shape: Sequence[int], axes: Sequence[int], strides: Sequence[Sequence[int]]) -> Levels:
    """Joins those of `axes` that every tensor steps through evenly."""
    sizes: list[int] = []
    levels: list[int] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if levels and all(s[levels[-1]] == s[axis] * shape[axis] for s in strides):
            sizes[-1] *= shape[axis]
            levels[-1] = axis
        else:
            sizes.append(shape[axis])
            levels.append(axis)
    if not levels:
        return Levels([1], [[0] for _ in strides])
    return Levels(sizes, [[s[axis] for axis in levels] for s in strides])


def across(spec: Spec, view: TensorMeta) -> Across | None:
    """How to step through a row of `view`, if two strides can say that."""
    sizes, (strides,) = merge(view.shape, spec.axes, [view.strides])
    width = spec.width(view.shape)
    if len(sizes) == 1:
        return Across(strides[0] * width, strides[0])
    return Across(*strides) if sizes == [spec.groups, width] else None


def is_flat(view: TensorMeta) -> bool:
    """Whether a parameter is contiguous."""
    sizes, (strides,) = merge(view.shape, range(len(view.shape)), [view.strides])
    return strides == [1] or math.prod(sizes) == 1


def broadcast(spec: Spec, name: str, view: TensorMeta, shape: tuple[int, ...]) -> TensorMeta:
    """An operand, as a tensor of the input's `shape`."""
    strides: dict[int, int]
    if PER[name] is Per.COLUMN:
        flat = dense_strides([shape[axis] for axis in spec.parameter_axes])
        strides = dict(zip(spec.parameter_axes, flat, strict=True))
    else:
        axes: Sequence[int] = range(len(shape) - len(view.shape), len(shape))
        if PER[name] is Per.TABLE and spec.rotation:
            axes = (*spec.rotation.table_axes, len(shape) - 1)
        steps = zip(axes, view.shape, view.strides, strict=True)
        strides = {axis: stride for axis, size, stride in steps if size > 1}
    return view._replace(shape=shape, strides=tuple(strides.get(a, 0) for a in range(len(shape))))


def split_axis(view: TensorMeta, axis: int, inner: int) -> TensorMeta:
    """`view` with one axis cut in two, of which the second has `inner` elements."""
    size, stride = view.shape[axis], view.strides[axis]
    return view._replace(
        shape=(*view.shape[:axis], size // inner, inner, *view.shape[axis + 1 :]),
        strides=(*view.strides[:axis], stride * inner, stride, *view.strides[axis + 1 :]),
    )
