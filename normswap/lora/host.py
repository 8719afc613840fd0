"""Which tensors LoRA's kernels can read, and launching them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from normswap.layout import TensorMeta, dense_strides
from normswap.reasons import Fallback, Unsupported
from normswap.runtime import backend, launcher
from normswap.runtime.launcher import Run
from normswap.spec import Kernel
from normswap.torch_internals import dispatch_mode_count, dual_level

HALF = (torch.bfloat16, torch.float16)
MOST_ELEMENTS = 2**31 - 2**24
"""The kernels use 32-bit offsets."""


def is_dense(x: TensorMeta) -> bool:
    sizes = zip(x.shape, x.strides, dense_strides(x.shape), strict=True)
    return not x.misalignment and all(n == 1 or own == dense for n, own, dense in sizes)


def can_read(x: TensorMeta) -> bool:
    """The kernels load 16 bytes at a time."""
    is_whole = x.shape[-1] % 8 == 0 and x.extent < MOST_ELEMENTS
    return is_whole and x.dtype in (*HALF, torch.float32) and is_dense(x)


@functools.cache
def lacks_tensor_cores(kernel: Kernel, device: torch.device) -> bool:
    """False if Triton cannot build for the device at all, which `bind` handles."""
    try:
        return backend.build(kernel, device, lambda card: not card.has_tensor_cores)
    except Unsupported:
        return False


def is_backward_watched() -> bool:
    """Whether something traces or differentiates the backward, and would miss a launch."""
    return bool(is_compiling() or is_grad_enabled() or dispatch_mode_count() or dual_level() >= 0)


def bind(
    describe: Callable[..., Any], kernel: Kernel, device: torch.device, *settings: Any
) -> Run | None:
    """`None`, after a warning, if the launch does not build. PyTorch then does its part."""
    run = launcher.bind(describe, kernel, device, *settings)
    return None if isinstance(run, Fallback) else run
