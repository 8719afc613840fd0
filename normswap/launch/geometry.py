"""Folding strided tensors of one shape into rows, groups and columns, without copying them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from normswap.layout import View
from normswap.spec import NormSpec


def merge(
    shape: Sequence[int], axes: Sequence[int], strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Joins those of `axes` that every tensor steps through evenly.

    Returns the sizes of the resulting levels, and each tensor's strides over them.
    """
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
        return [1], [[0] for _ in strides]
    return sizes, [[s[axis] for axis in levels] for s in strides]


def column_strides(spec: NormSpec, view: View) -> tuple[int, int] | None:
    """The strides from group to group and from column to column, if two such numbers exist."""
    sizes, (strides,) = merge(view.shape, spec.axes, [view.strides])
    width = spec.width(view.shape)
    if len(sizes) == 1:
        return strides[0] * width, strides[0]
    return (strides[0], strides[1]) if sizes == [spec.groups, width] else None


def is_flat(view: View) -> bool:
    """Whether a parameter is contiguous."""
    sizes, (strides,) = merge(view.shape, range(len(view.shape)), [view.strides])
    return strides == [1] or math.prod(sizes) == 1
