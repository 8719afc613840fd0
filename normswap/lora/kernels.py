"""Running LoRA's kernels, on contiguous tensors that `can_read` accepts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normswap.reasons import Unsupported
from normswap.runtime import backend
from normswap.spec import Kernel
from normswap.torch_internals import current_device

_HALF = (torch.bfloat16, torch.float16)
_FLOATS = (*_HALF, torch.float32)


def can_read(x: Tensor) -> bool:
    """The kernels load 16 bytes at a time, and count elements in 32 bits."""
    is_whole = x.shape[-1] % 8 == 0 and x.numel() < 2**31 - 2**24
    return is_whole and x.dtype in _FLOATS and is_aligned(x)


def can_multiply(a: Tensor, largest_rank: int) -> bool:
    """Triton's products of fp32 are either less exact or slower than cuBLAS's."""
    return a.dtype in _HALF and a.shape[0] <= largest_rank and is_aligned(a)


def is_aligned(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


@functools.lru_cache(maxsize=1024)
def bind(
    name: str, kernel: Kernel, device: torch.device, *settings: Any
) -> Callable[..., None] | None:
    """The launch of this name in `launch/lora.py`. `None`, with a warning, if it does not build."""
    from normswap.launch import lora

    launch = getattr(lora, name)(*settings)
    try:
        run = backend.build(kernel, device, lambda card: launch.bind(card, lora.PLACES))
    except Unsupported:
        return None

    def on_device(tensors: Sequence[Tensor | None], *numbers: int) -> None:
        if current_device() == device.index:
            return run(tensors, *numbers)
        with torch.cuda.device(device):
            return run(tensors, *numbers)

    return on_device if device.type == "cuda" else run
