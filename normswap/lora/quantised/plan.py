"""Dequantising weights of one layout, once a trial has shown that bitsandbytes does the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normswap.integrations import bitsandbytes
from normswap.integrations.bitsandbytes import Format, Packed
from normswap.layout import TensorMeta
from normswap.lora import host
from normswap.lora.quantised import launches
from normswap.lora.reasons import LoraReason
from normswap.reasons import Fallback, Unsupported
from normswap.runtime import launcher
from normswap.spec import Kernel

_DTYPES = (*host.HALF, torch.float32)
_BLOCKS = [2**n for n in range(5, 13)]
_GROUP = 256


class Settings(NamedTuple):
    """All that the trial depends on. `compute` is the layer's own dtype for its input and bias."""

    stored: Format
    compute: torch.dtype
    autocast: torch.dtype | None
    device: torch.device
    kernel: Kernel

    @property
    def dtype(self) -> torch.dtype:
        """That of the matmul."""
        return self.autocast or self.compute


class WeightPlan:
    """Raises `Unsupported` if a kernel does not build.

    Attributes:
        meta: the dequantised weight.
        forward, backward: they dequantise. For its backward, bitsandbytes rounds to the original
            weight's dtype first.
    """

    def __init__(self, shape: tuple[int, ...], settings: Settings, table: tuple[int, ...]) -> None:
        self.settings, self._table = settings, table
        self.meta = TensorMeta(shape, (), settings.dtype, settings.device).dense()
        self.forward = self.backward = self._bind(None)
        if settings.stored.dtype not in (settings.dtype, torch.float32):
            self.backward = self._bind(settings.stored.dtype)

    def _bind(self, through: torch.dtype | None) -> Callable[[Packed], Tensor]:
        (stored, _, _, device, kernel), (shape, _, dtype, *_) = self.settings, self.meta
        given = math.prod(shape), stored, self._table, through, dtype
        run = launcher.bind(launches.dequantise, kernel, device, *given)
        if isinstance(run, Fallback):
            raise Unsupported(run)
        new_weight = launcher.allocator(shape, dtype, device)

        def dequantise(packed: Packed) -> Tensor:
            run((*packed, weight := new_weight()))
            return weight

        return dequantise


def plan_for(
    shape: tuple[int, ...], metas: Sequence[TensorMeta | None], settings: Settings
) -> WeightPlan | Fallback:
    """`metas` describe a `Packed`."""
    stored, count = settings.stored, math.prod(shape)
    if torch.version.hip:
        return LoraReason.NOT_NVIDIA
    if stored.block not in _BLOCKS or stored.group not in (0, _GROUP):
        return LoraReason.WEIGHT_FORMAT
    if count % 8 or not 0 < count < host.MOST_ELEMENTS:
        return LoraReason.WEIGHT_SIZE(count)
    if not _can_read(metas, count, settings):
        return LoraReason.WEIGHT_FORMAT
    is_known = all(dtype in _DTYPES for dtype in (stored.dtype, settings.compute, settings.dtype))
    if not is_known or settings.compute not in (settings.dtype, torch.float32):
        return LoraReason.COMPUTE_DTYPE(settings.compute, settings.dtype)
    if isinstance(table := _checked_table(settings), Fallback):
        return table
    return WeightPlan(shape, settings, table)


def _can_read(metas: Sequence[TensorMeta | None], count: int, settings: Settings) -> bool:
    """Whether each tensor is dense and has the expected size. The codes may have any dtype."""
    stored, codes = settings.stored, metas[0]
    assert codes is not None
    blocks = math.ceil(count / stored.block)
    expected = [(codes.dtype, count // 2 / codes.dtype.itemsize), (torch.float32, blocks)]
    if stored.group:
        sizes = 256, math.ceil(blocks / stored.group), 1
        expected[1:] = [(torch.uint8, blocks), *[(torch.float32, size) for size in sizes]]
    return all(
        meta is not None
        and (meta.dtype, math.prod(meta.shape), meta.device) == (dtype, size, settings.device)
        and meta.misalignment % 4 == 0
        and host.is_dense(meta._replace(misalignment=0))
        for meta, (dtype, size) in zip(metas, expected, strict=False)
    )


@functools.cache
def _checked_table(settings: Settings) -> tuple[int, ...] | Fallback:
    """The bits of each code's value, if our kernel reproduces bitsandbytes with them."""
    # A new thread has none of the caller's dispatch modes, saved-tensor hooks or memory pools.
    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(_trial, settings).result()
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            return LoraReason.TRIAL_FAILED(repr(error))


@torch.no_grad()
def _trial(settings: Settings) -> tuple[int, ...] | Fallback:
    """Runs a small layer of this format, which has more than one group of scales."""
    (stored, compute, autocast, device, _), dtype = settings, settings.dtype
    shape, generator = (_GROUP + 64, stored.block), torch.Generator().manual_seed(0)
    weight, bias, x = [
        torch.randn(size, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for size in (shape, shape[:1], (16, stored.block))
    ]
    layer = bitsandbytes.layer_with(weight, bias.to(compute), stored)
    if (found := bitsandbytes.read(layer)) is None or found[1] != stored:
        return LoraReason.WEIGHT_FORMAT
    packed, _, state = found
    table = tuple(bitsandbytes.code_values(stored, device).view(torch.int32).tolist())
    plan = WeightPlan(shape, settings, table)
    forward, backward = plan.forward(packed), plan.backward(packed)
    if not (
        _has_same_bits(forward, bitsandbytes.dequantise(packed.codes, state, dtype))
        and _has_same_bits(backward, bitsandbytes.dequantise(packed.codes, state).to(dtype))
    ):
        return LoraReason.OTHER_BITS
    ours = F.linear(x.to(dtype), forward, bias.to(dtype)).float()
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        theirs = layer(x)
        if not _multiplies_by(layer, forward):
            return LoraReason.OTHER_BITS
    # The library's matmul on packed weights sums in another order, and may round elsewhere.
    tolerance = max(2 * torch.finfo(dtype).eps, 2e-3) * ours.norm()
    is_same = theirs.dtype is x.dtype and (theirs - ours).norm() <= tolerance
    return table if is_same else LoraReason.OTHER_PRODUCT


@torch.enable_grad()
def _multiplies_by(layer: Any, weight: Tensor) -> bool:
    """Whether the layer trains with exactly this weight. It loses its bias.

    One-hot rows give the same bits in any order of summation.
    """
    width = weight.shape[1]
    rows = torch.arange(bitsandbytes.most_packed_rows() + 64, device=weight.device)
    x, layer.bias = F.one_hot(rows % width, width).float().requires_grad_(), None
    return torch.equal(layer(x), F.linear(x.to(weight.dtype), weight).float())


def _has_same_bits(ours: Tensor, theirs: Tensor) -> bool:
    return torch.equal(ours.view(torch.uint8), theirs.contiguous().view(torch.uint8))
