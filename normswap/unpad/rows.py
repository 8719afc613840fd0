"""Taking a batch's rows in another order. Our kernel costs the host half of what PyTorch's do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from normswap.layout import TensorMeta, describe
from normswap.reasons import Fallback
from normswap.runtime import backend, launcher
from normswap.runtime.modes import blocking_mode_now
from normswap.spec import Kernel
from normswap.torch_internals import dispatch_mode_count

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def take_rows(x: Tensor, index: Tensor, shape: tuple[int, int], kernel: Kernel) -> Tensor:
    """From `[a, b, ...]` to `[*shape, ...]`. Where `index` is negative, the row is zero."""
    is_tracked = (x.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling()
    if not (is_tracked or dispatch_mode_count() or blocking_mode_now()) and x.is_contiguous():
        if (metas := describe([x])) and (found := _bind(metas[0], shape, kernel)):
            allocate, run = found
            run((x, index, out := allocate()))
            return out
    # `flatten` does not take the gradients of `is_grads_batched`.
    rows = x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]).index_select(0, index.clamp(min=0))
    is_zero = (index < 0).view(-1, *[1] * (x.ndim - 2))
    return rows.masked_fill(is_zero, 0).view(*shape, *x.shape[2:])


@functools.lru_cache(maxsize=1024)
def _bind(
    x: TensorMeta, shape: tuple[int, int], kernel: Kernel
) -> tuple[Callable[[], Tensor], launcher.Run] | None:
    width = math.prod(x.shape[2:])
    if x.dtype not in _DTYPES or width % 8 or x.misalignment or not x.has_data:
        return None
    if backend.why_not_triton(kernel, x.device):
        return None
    from normswap.unpad import launches

    run = launcher.bind(launches.take_rows, kernel, x.device, math.prod(shape), width, x.dtype)
    allocate = launcher.allocator((*shape, *x.shape[2:]), x.dtype, x.device)
    return None if isinstance(run, Fallback) else (allocate, run)
