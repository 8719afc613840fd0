"""Running the experts' kernels. Each raises `Unsupported` if it cannot be built."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from normswap.reasons import Fallback, Unsupported
from normswap.runtime import launcher
from normswap.spec import Kernel

_PIECES, _MOST_PARTS = 512, 16
"""A bias's gradient is split into about 512 partial sums, and at most 16 for each expert."""


def launch(name: str, kernel: Kernel, sizes: tuple[Any, ...], **tensors: Tensor | None) -> None:
    """Runs `launches.<name>`. Its outputs must be contiguous and aligned, as new tensors are."""
    # This imports Triton.
    from normswap.experts import launches

    given = {key: _aligned(tensor) for key, tensor in tensors.items() if tensor is not None}
    dtypes = tuple([(key, tensor.dtype) for key, tensor in given.items()])
    run = launcher.bind(getattr(launches, name), kernel, given["out"].device, dtypes, *sizes)
    if isinstance(run, Fallback):
        raise Unsupported(run)
    run(launches.IO(**given))


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def shares(weights: Tensor, width: int) -> Tensor:
    """A buffer for the routing weights' gradient, with a partial sum for each block of columns."""
    from normswap.experts.launches import blocks_in_row

    return weights.new_empty((blocks_in_row(width), len(weights)), dtype=torch.float32)


def sum_per_expert(kernel: Kernel, rows: Tensor, ends: Tensor) -> Tensor:
    """In fp32, and in a fixed order."""
    count, width = len(ends), rows.shape[1]
    parts = min(_MOST_PARTS, max(1, _PIECES // count))
    out = rows.new_empty((count, parts, width), dtype=torch.float32)
    launch("per_expert", kernel, (count, width, parts), out=out, x=rows, ends=ends)
    return out.sum(1)
