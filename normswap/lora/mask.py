"""The mask of LoRA's dropout, as the backward uses it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from normswap.layout import meta_of
from normswap.lora import host, launches
from normswap.spec import Kernel

_LARGEST_RANK = 128
"""The largest rank that `masked_product` holds in one tile."""
_GATHER = 0x0102040810204080
"""Multiplying by it packs the lowest bits of an int64's eight bytes into its top byte."""


class Mask(NamedTuple):
    """`data` is int8 with a bit for each element, or bool unless 8 divides the row's width."""

    data: Tensor
    scale: float
    kernel: Kernel

    @classmethod
    def of(cls, is_kept: Tensor, scale: float, kernel: Kernel) -> Mask:
        """From the booleans of ATen's dropout."""
        if is_kept.shape[-1] % 8:
            return cls(is_kept.contiguous(), scale, kernel)
        words = is_kept.contiguous().view(-1).view(torch.int64)
        return cls(((words * _GATHER) >> 56).to(torch.int8), scale, kernel)

    @property
    def is_packed(self) -> bool:
        return self.data.dtype is torch.int8

    def _serves(self, rows: Tensor) -> bool:
        """Whether a kernel can take both."""
        is_readable = self.is_packed and host.is_dense(meta_of(self.data))
        return is_readable and host.can_read(meta_of(rows))

    def apply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The dropped `rows` in `dtype`, without a gradient."""
        if self._serves(rows):
            settings = (rows.numel(), rows.dtype, dtype, self.scale)
            if run := host.bind(launches.apply, self.kernel, rows.device, *settings):
                out = torch.empty_like(rows, dtype=dtype)
                run((rows, self.data, out))
                return out
        return self.apply_in_pytorch(rows.to(torch.promote_types(rows.dtype, dtype))).to(dtype)

    def apply_in_pytorch(self, rows: Tensor) -> Tensor:
        is_kept = self.data
        if self.is_packed:
            bits = torch.arange(8, dtype=torch.int8, device=is_kept.device)
            is_kept = ((is_kept[:, None] >> bits) & 1).bool()
        return torch.ops.aten.native_dropout_backward(rows, is_kept.view(rows.shape), self.scale)

    def masked_product(self, low: Tensor, a: Tensor) -> Tensor:
        """`apply(low @ a)`, for a fresh `low`."""
        (rows, rank), width = low.shape, a.shape[1]
        out = low.new_empty((rows, width))
        fits = a.dtype in host.HALF and rank <= _LARGEST_RANK and host.is_dense(meta_of(a))
        if fits and self._serves(out) and not host.lacks_tensor_cores(self.kernel, low.device):
            settings = (rows, width, rank, (0, 0), low.dtype, self.scale, True)
            if run := host.bind(launches.up, self.kernel, low.device, *settings):
                run((low, a, self.data, None, out))
                return out
        return self.apply(torch.mm(low, a, out=out), low.dtype)
