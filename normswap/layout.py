"""How tensors lie in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])


class TensorMeta(NamedTuple):
    """A tensor without its data: all that a plan depends on.

    `misalignment` is its address modulo 16, or -1 if it has no memory.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int = 0
    requires_grad: bool = False
    is_inference: bool = False

    @property
    def extent(self) -> int:
        """The storage offset of the last element from the first."""
        return sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> tuple[int, ...]:
        return memory_order(self.shape, self.strides)

    @property
    def has_data(self) -> bool:
        """False if it is empty or has no memory, as when a sharded weight was freed."""
        return self.misalignment >= 0 and 0 not in self.shape

    def dense(
        self, order: Sequence[int] | None = None, dtype: torch.dtype | None = None
    ) -> TensorMeta:
        """A fresh tensor of this shape, which needs a gradient if this one does."""
        shape, dtype = tuple(self.shape), dtype or self.dtype
        strides = dense_strides(shape, order)
        return TensorMeta(shape, strides, dtype, self.device, requires_grad=self.requires_grad)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def copy_of(self, tensor: Tensor) -> Tensor:
        return self.empty().copy_(tensor)


TensorMetas = dict[str, TensorMeta]
"""By the names in `Operands` and `Results`."""


def describe(tensors: Sequence[Tensor | None]) -> tuple[TensorMeta | None, ...] | None:
    """Each tensor's `TensorMeta`, or `None` if one's values are not simply those in its memory."""
    try:
        if all(t is None or _is_plain(t) for t in tensors):
            return tuple([None if t is None else meta_of(t) for t in tensors])
    except RuntimeError:
        # The wrappers of `torch.func` look plain, but have no address.
        pass
    return None


def meta_of(tensor: Tensor) -> TensorMeta:
    address = tensor.data_ptr()
    return TensorMeta(
        tuple(tensor.shape),
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        address & 15 if address else -1,
        tensor.requires_grad,
        tensor.is_inference(),
    )


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )


@functools.cache
def picker(*positions: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it returns a sequence for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], (positions[0] + 1) or None) if positions else slice(0))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes from the outermost in memory. Broadcast and size-one axes keep their place."""
    telling = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] > 0]
    # An insertion sort, because torch.compile cannot trace `sorted` over symbolic strides.
    ranked: list[int] = []
    for axis in telling:
        ranked.insert(len([other for other in ranked if strides[other] >= strides[axis]]), axis)
    return tuple([ranked[telling.index(a)] if a in telling else a for a in range(len(shape))])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a dense tensor whose axes lie in `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def arrange(tensor: Tensor, order: Sequence[int] | None) -> Tensor:
    """`tensor`, dense and with its axes in `order`; copied only if it is not so already."""
    if order is None:
        return tensor.contiguous()
    return tensor.permute(*order).contiguous().permute([order.index(a) for a in range(len(order))])
