"""The adapter's dropout, under the mask that PEFT's code would draw.

On a GPU that mask depends on the dtype that is dropped, usually fp32. ATen would read and write
the input in that dtype, so our kernel reproduces its Philox stream. PyTorch does not guarantee how
ATen maps random numbers to elements, so the two are compared before the first use.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from normswap.layout import TensorMeta, meta_of
from normswap.lora import host, launches
from normswap.lora.mask import Mask
from normswap.runtime import backend, launcher, philox
from normswap.runtime.launcher import Run
from normswap.spec import Kernel


class Settings(NamedTuple):
    """`dropout(x.to(dropout_dtype), p).to(dtype)`. With a `rank`, that is multiplied by `a`."""

    p: float
    dropout_dtype: torch.dtype
    dtype: torch.dtype
    kernel: Kernel
    rank: int = 0


class Dropout:
    """For inputs of one layout. `scale` multiplies the elements that are kept."""

    def __init__(self, x: TensorMeta, settings: Settings, grid: philox.Grid | None = None) -> None:
        self.x, self.settings, self._grid = x, settings, grid
        self.scale = philox.scale_of(settings.p, settings.dropout_dtype)
        self._may_draw = x.device.type == "cuda" and host.can_read(x)
        self._runs: dict[tuple[bool, bool], Run | None] = {}
        self._new_rows = launcher.allocator(x.shape, settings.dtype, x.device)
        self._new_mask = launcher.allocator((math.prod(x.shape) // 8,), torch.int8, x.device)

    def on_triton(
        self,
        x: Tensor,
        a: Tensor | None = None,
        low_partials: Tensor | None = None,
        needs_mask: bool = True,
        needs_rows: bool = True,
    ) -> tuple[Tensor, Tensor] | None:
        """The dropped input and the mask's bits, if our kernel can draw them now.

        The product's partial sums go to `low_partials`. What is not needed stays unwritten.
        """
        if not self._may_draw or philox.is_in_foreign_capture():
            return None
        if (needs := (needs_mask, needs_rows)) not in self._runs:
            self._runs[needs] = self._bind(*needs)
        if not (run := self._runs[needs]):
            return None
        dropped, bits, (origin, numbers) = self._new_rows(), self._new_mask(), self._draws.reserve()
        run((x, bits, dropped, a, low_partials, origin), *numbers)
        return dropped, bits

    def in_pytorch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The dropped input, and a `Mask`'s data."""
        p, dropout_dtype, dtype, kernel, *_ = self.settings
        dropped, is_kept = torch.native_dropout(x.detach().to(dropout_dtype), p, True)
        return dropped.to(dtype).contiguous(), Mask.of(is_kept, self.scale, kernel).data

    def _bind(self, needs_mask: bool, needs_rows: bool) -> Run | None:
        x, (p, _, dtype, kernel, rank) = self.x, self.settings
        checked = self.settings._replace(p=0.3)
        if not (grid := self._grid or _checked_grid(x.device, x.dtype, checked)):
            return None
        self._draws = philox.Draws(x.device, math.prod(x.shape), p, grid)
        sizes = math.prod(x.shape[:-1]), x.shape[-1], rank
        settings = *sizes, x.dtype, dtype, needs_mask, needs_rows, self.scale
        return host.bind(launches.down, kernel, x.device, *settings, *grid)


@functools.cache
def _checked_grid(
    device: torch.device, source: torch.dtype, settings: Settings
) -> philox.Grid | None:
    """The grid with which our kernel reproduces ATen's mask for these dtypes, if there is one."""
    dropout_dtype = settings.dropout_dtype
    # ATen rounds to the dtype that it drops, and our kernel only to the last one.
    is_exact = dropout_dtype is torch.float32 or source is dropout_dtype is settings.dtype
    if torch.version.hip or not is_exact:
        return None
    for grid in philox.likely_grids(device, dropout_dtype):
        # Less than one iteration of ATen's grid-stride loop, and an odd and an even number.
        turn = 4 * grid.threads // 1024
        counts = [3, 2 * turn + 3, 4 * turn - 3]
        inputs = (torch.linspace(1, 3, 1024, device=device).repeat(n, 1) for n in counts)
        if all(_repeats_aten(x.to(source), settings, grid) for x in inputs):
            return grid
    backend.warn_once(
        f"normswap leaves LoRA's dropout in {dropout_dtype} to PyTorch, which is slower: "
        "its kernel does not draw the masks that this PyTorch does."
    )
    return None


def _repeats_aten(x: Tensor, settings: Settings, grid: philox.Grid) -> bool:
    """Whether both give the same mask and RNG offset. The generator's state is restored."""
    generator, rank = torch.cuda.default_generators[x.get_device()], settings.rank
    dropout, (rows, width) = Dropout(meta_of(x), settings, grid), x.shape
    a = x.new_ones((rank, width), dtype=settings.dtype)
    partials = x.new_empty(launches.down_partials(rows, width, rank), dtype=torch.float32)
    with philox.generator_lock:
        before = generator.get_offset()
        try:
            expected, after = dropout.in_pytorch(x)[0], generator.get_offset()
            generator.set_offset(before)
            ours = dropout.on_triton(x, a, partials)
            return bool(ours and generator.get_offset() == after and ours[0].equal(expected))
        finally:
            generator.set_offset(before)
