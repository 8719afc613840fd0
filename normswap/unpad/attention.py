"""A stand-in for a block's mask, which makes SDPA attend within each packed sequence."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from normswap.blocks.arguments import Bucketed
from normswap.reasons import Unsupported
from normswap.runtime.modes import autocast_dtype, device_type
from normswap.torch_internals import flash_attention
from normswap.unpad.packing import Packing
from normswap.unpad.reasons import UnpadReason


@dataclass(eq=False)
class PackedMask(Bucketed):
    """It is no tensor, so any use but SDPA's fails, and shows that the block is unfit.

    Attributes:
        padded: unless the flash kernel runs, the padded batch's shape, the `Packing`'s index
            and its inverse, and the batch's own mask.
    """

    tokens: int
    bounds: Tensor
    longest: int
    window: tuple[int, int] | None
    is_causal: bool
    dtype: torch.dtype
    padded: tuple[tuple[int, int], Tensor, Tensor, Tensor | None] | None

    ndim, was_used = 4, False

    @classmethod
    def of(
        cls, packing: Packing, is_causal: bool, dtype: torch.dtype, is_flash: bool
    ) -> PackedMask:
        sequences, tables = packing.sequences, packing.tables
        padded = None if is_flash else (tables.shape, tables.index, tables.inverse, packing.mask)
        mask = cls(
            packing.size,
            packing.bounds,
            packing.longest,
            sequences.window,
            is_causal,
            dtype,
            padded,
        )
        mask.padded_ratio = len(tables.inverse) / packing.size
        return mask

    def parts(self) -> tuple[object, ...]:
        # A graph uses its own copy.
        self.was_used = True
        return (
            self.tokens,
            self.bounds,
            self.longest,
            self.window,
            self.is_causal,
            self.dtype,
            self.padded,
        )

    @property
    def shape(self) -> torch.Size:
        return torch.Size((1, 1, self.tokens, self.tokens))

    def contiguous(self) -> PackedMask:
        return self

    def __getitem__(self, index: Any) -> PackedMask:
        """Older models cut their mask to the keys' length, which leaves it whole."""
        for part, size in zip(index, self.shape, strict=True):
            if not isinstance(part, slice) or part.indices(size) != (0, size, 1):
                raise Unsupported(UnpadReason.MASK_USE)
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        if getattr(function, "__name__", "") != "scaled_dot_product_attention":
            raise Unsupported(UnpadReason.MASK_USE)
        return _attend(*args, **(kwargs or {}))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: PackedMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors = [query, key, value]
    if is_causal or any(t.ndim != 4 or t.shape[::2] != (1, attn_mask.tokens) for t in tensors):
        raise Unsupported(UnpadReason.MASK_USE)
    if query.device != attn_mask.bounds.device:
        raise Unsupported(UnpadReason.DEVICE)
    attn_mask.was_used = True
    if (dtype := autocast_dtype(device_type(query))) and query.dtype != torch.float64:
        tensors = [t.to(dtype) for t in tensors]
    if attn_mask.padded is None and not _suits_flash(*tensors):
        raise Unsupported(UnpadReason.NO_FLASH)
    attend = _flash if attn_mask.padded is None else _padded
    q, k, v = [t.transpose(1, 2) for t in tensors]
    return attend(q, k, v, attn_mask, dropout_p, scale).transpose(1, 2)


def _flash(
    q: Tensor, k: Tensor, v: Tensor, mask: PackedMask, dropout: float, scale: float | None
) -> Tensor:
    left, right = mask.window or (None, None)
    return flash_attention(
        *[t.squeeze(0) for t in (q, k, v)],
        *(mask.bounds, mask.bounds, mask.longest, mask.longest),
        dropout_p=dropout,
        is_causal=mask.is_causal and not mask.window,
        return_debug_mask=False,
        scale=scale,
        window_size_left=left,
        window_size_right=right,
    )[0].unsqueeze(0)


def _padded(
    q: Tensor, k: Tensor, v: Tensor, mask: PackedMask, dropout: float, scale: float | None
) -> Tensor:
    """The padded model's own attention, for any dtype, head size and device."""
    assert mask.padded is not None
    shape, index, inverse, own = mask.padded
    q, k, v = [t.squeeze(0).index_select(0, inverse).unflatten(0, shape) for t in (q, k, v)]
    q, k, v = [t.transpose(1, 2) for t in (q, k, v)]
    if k.shape[1] != q.shape[1]:
        # With a mask, grouped heads would get SDPA's slowest kernel.
        k, v = [t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v)]
    is_causal = mask.is_causal and own is None
    result = scaled_dot_product_attention(q, k, v, own, dropout, is_causal, scale=scale)
    return result.transpose(1, 2).flatten(0, 1).index_select(0, index).unsqueeze(0)


def _suits_flash(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Unlike SDPA's own test, it is the same with and without gradients, as dropout must be."""
    head = q.shape[-1]
    return (
        head <= widest_flash_head(q.device, q.dtype)
        and head % 8 == 0
        and k.shape == v.shape
        and all(t.stride(-1) == 1 for t in (q, k, v))
    )


def widest_flash_head(device: torch.device, dtype: torch.dtype) -> int:
    """0 where flash attention does not run."""
    if device.type != "cuda" or dtype not in (torch.float16, torch.bfloat16):
        return 0
    return _widest_head_on(device) if torch.backends.cuda.flash_sdp_enabled() else 0


@functools.cache
def _widest_head_on(device: torch.device) -> int:
    capability = torch.cuda.get_device_capability(device)
    is_built = torch.backends.cuda.is_flash_attention_available() and not torch.version.hip
    if not is_built or not (8, 0) <= capability <= (12, 1):
        return 0
    # The other cards have too little shared memory for the backward of wider heads.
    return 256 if capability in ((8, 0), (9, 0)) else 192
