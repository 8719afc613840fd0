"""The adapter's first half, `dropout(x) @ a.T`, under the mask that PEFT's code would draw.

On a GPU that mask depends on the dtype that is dropped, usually fp32. ATen would read and write
the input in that dtype, so our kernel repeats its draw. How ATen deals out its random numbers is
no promise of PyTorch's, and the two are compared before the first use.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from normswap.lora import kernels, philox
from normswap.lora.mask import Mask
from normswap.runtime import backend
from normswap.spec import Kernel

_LARGEST_RANK = 64
"""Whose tiles fit in shared memory."""
_NO_DRAW = (0, 0, 0, 0)


class Down(NamedTuple):
    """`dropped` has the rows that `a` read, and `low` is their product. Neither has a gradient.

    `is_on_triton` says that our kernel read the input, and drew the mask if there is one.
    """

    dropped: Tensor
    mask: Mask | None
    low: Tensor
    is_on_triton: bool = False


def without_dropout(x: Tensor, a: Tensor, copies: bool, kernel: Kernel) -> Down:
    """`x` has no gradient. With `copies`, `dropped` shares no memory with `x`."""
    rows = x.reshape(-1, x.shape[-1])
    writes = copies or x.dtype is not a.dtype
    if kernels.can_multiply(a, _LARGEST_RANK) and kernels.can_read(rows):
        settings = (*rows.shape, a.shape[0], x.dtype, a.dtype, False, writes)
        if run := kernels.bind("down", kernel, x.device, *settings):
            dropped = torch.empty_like(rows, dtype=a.dtype) if writes else rows
            low = a.new_empty((rows.shape[0], a.shape[0]))
            run((rows, None, dropped, a, low), *_NO_DRAW)
            return Down(dropped, None, low, True)
    dropped = rows.to(a.dtype, copy=copies)
    return Down(dropped, None, torch.mm(dropped, a.detach().t()))


def with_dropout(
    x: Tensor,
    a: Tensor,
    p: float,
    drawn_in: torch.dtype,
    kernel: Kernel,
    needs_mask: bool = True,
    needs_rows: bool = True,
) -> Down:
    """With the mask of `dropout(x.to(drawn_in), p)`. What is not needed may stay unwritten."""
    # A CUDA graph's replay takes its offset from memory that only ATen knows.
    if x.is_cuda and kernels.can_read(x) and not torch.cuda.is_current_stream_capturing():
        if grid := _checked_grid(x.device, x.dtype, drawn_in, a.dtype, kernel):
            if found := _draw(x, a, p, grid, kernel, needs_mask, needs_rows):
                return found
    dropped, is_kept = torch.native_dropout(x.to(drawn_in), p, True)
    dropped, _, low, _ = without_dropout(dropped.to(a.dtype), a, False, kernel)
    return Down(dropped, Mask.of(is_kept, philox.scale_of(p, drawn_in), kernel), low)


def _draw(
    x: Tensor,
    a: Tensor,
    p: float,
    grid: philox.Grid,
    kernel: Kernel,
    needs_mask: bool = True,
    needs_rows: bool = True,
) -> Down | None:
    (rank, width), scale = a.shape, philox.scale_of(p, torch.float32)
    rows, multiplies = x.numel() // width, kernels.can_multiply(a, _LARGEST_RANK)
    settings = (rank * multiplies, x.dtype, a.dtype, needs_mask, needs_rows or not multiplies)
    if not (run := kernels.bind("down", kernel, x.device, rows, width, *settings, scale, *grid)):
        return None
    dropped, bits = a.new_empty((rows, width)), a.new_empty(rows * width // 8, dtype=torch.int8)
    low = a.new_empty((rows, rank))
    run((x, bits, dropped, a, low), *philox.reserve(x, p, grid))
    if not multiplies:
        torch.mm(dropped, a.detach().t(), out=low)
    return Down(dropped, Mask(bits, scale, kernel), low, True)


@functools.cache
def _checked_grid(
    device: torch.device,
    source: torch.dtype,
    drawn_in: torch.dtype,
    dtype: torch.dtype,
    kernel: Kernel,
) -> philox.Grid | None:
    """The grid with which our kernel repeats ATen's for these dtypes, if there is one."""
    # ATen rounds to the dtype that it drops, and our kernel only to the last one.
    is_exact = drawn_in is torch.float32 or source is drawn_in is dtype
    if torch.version.hip or not is_exact:
        return None
    a = torch.ones(16, 1024, dtype=dtype, device=device)
    for grid in philox.likely_grids(device, drawn_in):
        # Part of one turn of ATen's threads, and an odd and an even number of turns.
        turn = 4 * grid.threads // 1024
        counts = [3, 2 * turn + 3, 4 * turn - 3]
        inputs = (torch.linspace(1, 3, 1024, device=device).repeat(n, 1) for n in counts)
        if all(_repeats_aten(x.to(source), a, drawn_in, grid, kernel) for x in inputs):
            return grid
    backend.warn_once(
        f"normswap leaves LoRA's dropout in {drawn_in} to PyTorch, which is slower: "
        "its kernel does not draw the masks that this PyTorch does."
    )
    return None


def _repeats_aten(
    x: Tensor, a: Tensor, drawn_in: torch.dtype, grid: philox.Grid, kernel: Kernel
) -> bool:
    """Whether both drop the same, and advance the generator alike. It is put back."""
    generator, p = torch.cuda.default_generators[x.get_device()], 0.3
    with philox.generator_lock:
        before = generator.get_offset()
        try:
            expected = torch.nn.functional.dropout(x.to(drawn_in), p).to(a.dtype)
            after = generator.get_offset()
            generator.set_offset(before)
            ours = _draw(x, a, p, grid, kernel)
            return bool(ours and generator.get_offset() == after and ours.dropped.equal(expected))
        finally:
            generator.set_offset(before)
