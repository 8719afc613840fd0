"""The global switches by which PyTorch picks a kernel. A graph has baked them in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.backends import cuda, cudnn

from normswap.torch_internals import sdpa_priority, set_sdpa_priority

Flag = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attributes(owner: object, names: str) -> list[Flag]:
    return [
        (functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))
        for name in names.split()
    ]


_IN_BACKWARD: list[Flag] = [
    *_attributes(cuda.matmul, "fp32_precision allow_fp16_accumulation"),
    *_attributes(cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    *_attributes(cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    *_attributes(cudnn, "enabled deterministic benchmark"),
    *_attributes(cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
]
_ALL: list[Flag] = [
    *_IN_BACKWARD,
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
    (lambda: tuple(sdpa_priority()), set_sdpa_priority),
    (torch.get_default_dtype, torch.set_default_dtype),
]


def current() -> tuple[object, ...]:
    return tuple([get() for get, _ in _ALL])


def same_for_backward(flags: tuple[object, ...]) -> bool:
    """Whether those that a backward without a recomputation reads still have these values."""
    return all(get() == value for (get, _), value in zip(_IN_BACKWARD, flags, strict=False))


@contextlib.contextmanager
def set_to(flags: tuple[object, ...]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for (get, assign), value in zip(_ALL, flags, strict=True):
            if (now := get()) != value:
                assign(value)
                undo.callback(assign, now)
        yield


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """A block that is stopped half way may have set a flag, and not yet set it back."""
    before, precision = current(), _legacy_precision()
    try:
        yield
    except BaseException:
        if precision and _legacy_precision() != precision:
            torch.set_float32_matmul_precision(precision)
        for (get, assign), value in zip(_ALL, before, strict=True):
            if get() != value:
                assign(value)
        raise


def _legacy_precision() -> str | None:
    """PyTorch keeps it beside `fp32_precision`, and refuses to tell it if the two disagree."""
    with contextlib.suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None
