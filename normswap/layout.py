"""How tensors lie in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PLAIN: dict[Any, bool] = {Tensor: True, torch.nn.Parameter: True}


class View(NamedTuple):
    """A tensor without its data. `misalignment` is its address modulo 16, or -1 if it has none."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0

    @property
    def extent(self) -> int:
        """How far the last element lies behind the first."""
        return sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def dense(self, order: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> View:
        """A fresh tensor of this shape."""
        shape = tuple(self.shape)
        return View(shape, dense_strides(shape, order), dtype or self.dtype, self.device)


def describe(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """Each tensor's `View` as a bare tuple, which is faster to build: all that a plan depends on.

    Returns `None` if one is not an ordinary strided tensor.
    """
    try:
        return tuple(
            [
                None
                if t is None
                else _PLAIN[type(t)]
                and (t.shape, t.stride(), t.dtype, t.device, p & 15 if (p := t.data_ptr()) else -1)
                for t in tensors
            ]
        )
    except (KeyError, RuntimeError):
        return None


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost in memory. Those whose stride says nothing keep their place."""
    telling = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] > 0]
    # An insertion sort, because torch.compile cannot trace `sorted` over symbolic strides.
    ranked: list[int] = []
    for axis in telling:
        ranked.insert(len([other for other in ranked if strides[other] >= strides[axis]]), axis)
    return tuple([ranked[telling.index(a)] if a in telling else a for a in range(len(shape))])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a gapless tensor whose axes lie in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def arrange(tensor: Tensor, order: Sequence[int] | None) -> Tensor:
    """`tensor`, gapless and with its axes in `order`; copied only if it is not so already."""
    if order is None:
        return tensor.contiguous()
    return tensor.permute(*order).contiguous().permute([order.index(a) for a in range(len(order))])
