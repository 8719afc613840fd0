"""Moving tensors into and out of a graph's fixed memory, without changing their layouts.

A kernel is chosen by its operands' strides and alignment, and another kernel may round otherwise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normswap.layout import PLAIN_TYPES
from normswap.reasons import Unsupported
from normswap.replay.reasons import ReplayReason
from normswap.runtime import copying
from normswap.spec import Kernel
from normswap.torch_internals import empty_strided_cuda, version_of

Strides = tuple[int, ...]

_ALIGNMENT = 16


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides
    dtype: torch.dtype
    requires_grad: bool


def layouts(tensors: Sequence[Tensor], device: torch.device) -> tuple[Layout, ...]:
    """Raises `Unsupported` for a tensor that a fresh one of the same layout could not stand for."""
    for t in tensors:
        if type(t) not in PLAIN_TYPES or t.layout is not torch.strided or t.is_nested:
            raise Unsupported(ReplayReason.TENSOR_KIND(type(t).__name__))
        if t.device != device:
            raise Unsupported(ReplayReason.OTHER_DEVICE(t.device))
        if t.data_ptr() % _ALIGNMENT:
            raise Unsupported(ReplayReason.MISALIGNED)
    new = tuple.__new__
    return tuple([new(Layout, (t.shape, t.stride(), t.dtype, t.requires_grad)) for t in tensors])


def has_memory(t: Tensor) -> bool:
    """Whether it has an address of its own, as a quantised weight does and a DTensor does not."""
    is_wrapper = type(t).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (
        is_wrapper or t.layout is not torch.strided or t.is_nested or nn.parameter.is_lazy(t)
    )


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    layout = tuple(like.shape), like.stride()
    if like.is_cuda:
        return functools.partial(empty_strided_cuda, *layout, like.dtype)
    return functools.partial(torch.empty_strided, *layout, dtype=like.dtype, device=like.device)


def with_strides(likes: Sequence[Tensor], strides: Sequence[Strides]) -> list[Tensor]:
    pairs = zip(likes, strides, strict=True)
    return [t.new_empty_strided(t.shape, each) for t, each in pairs]


def are_aligned(tensors: Sequence[Tensor]) -> bool:
    return not any(t.data_ptr() % _ALIGNMENT for t in tensors)


def clone(t: Tensor) -> Tensor:
    """Unlike `Tensor.clone`, it keeps gaps and overlaps."""
    return Buffers([t]).clone()[0]


def lie_alike(a: Tensor, b: Tensor) -> bool:
    is_same_order = a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
    return is_same_order and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def span(t: Tensor) -> Tensor:
    """All memory from the first element to the last. Unlike an expanded tensor, it is writable."""
    if t.is_contiguous():
        return t
    last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
    return t.as_strided((last + 1,), (1,))


class Buffers:
    """Tensors that stay where they are. How to fill and to copy them is worked out once."""

    def __init__(self, tensors: Sequence[Tensor], kernel: Kernel = Kernel.PYTORCH) -> None:
        self.tensors = list(tensors)
        self._allocators = list(map(_allocator, tensors))
        self._spans = list(map(span, tensors))
        self._strided = [i for i, t in enumerate(tensors) if not t.is_contiguous()]
        self._copy = copying.copier(self._spans, kernel)

    def load(self, sources: Sequence[Tensor]) -> None:
        """Each must lie like its buffer."""
        copy = self._copy if copying.are_plain(sources) else copying.one_by_one
        copy(self._spans, self._spans_of(sources))

    def clone(self) -> list[Tensor]:
        clones = [allocate() for allocate in self._allocators]
        self._copy(self._spans_of(clones), self._spans)
        return clones

    def _spans_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        spans = list(tensors)
        for i in self._strided:
            spans[i] = span(spans[i])
        return spans


class Copies:
    """Of the inputs of one pass. All blocks share that of a mask, while it is unchanged."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def clear(self) -> None:
        self._made.clear()

    def of(self, t: Tensor) -> Tensor:
        if t.requires_grad:
            copy = t.clone()
        else:
            key = id(t), 0 if t.is_inference() else version_of(t)
            if key not in self._made:
                self._made[key] = t, clone(t)
            copy = self._made[key][1]
        vars(copy).update(vars(t))
        return copy
