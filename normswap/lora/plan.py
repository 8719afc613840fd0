"""The adapter's part of a layer, for tensors of one layout: in PyTorch's operators, or in kernels.

A call packs its three low-rank matrices in one tensor, `factors`: `a` and `b.T` in the dtype that
they are multiplied in, and `low = dropout(x) @ a.T`. Under a checkpoint, each tensor that is
saved costs the host more than a launch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap.layout import TensorMeta, describe
from normswap.lora import dropout, host, launches
from normswap.lora.mask import Mask
from normswap.lora.reasons import LoraReason
from normswap.reasons import Outcome
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.spec import Kernel

_LARGEST_RANK = 64
"""The largest rank whose tiles fit in shared memory."""
_NO_DRAW = (0, 0, 0, 0)

Down = tuple[Tensor, Tensor | None, Tensor | None, bool]
"""The factors, `dropout(x)`, the mask's data, and whether a kernel of ours ran.

None has a gradient. The last two tensors may be unwritten, if the call did not need them.
"""
Drawn = tuple[Tensor, Tensor]
"""`dropout(x)` and the mask's data."""
Backward = Callable[..., tuple[Tensor | None, Tensor | None, Tensor | None]]


class LayerMeta(NamedTuple):
    """What a plan is made for.

    Attributes:
        x: the input, as it is given. It is cast to `given` for the matmuls.
        addend: the base layer's bias, or the whole result of one that was called.
        dropout_dtype, adapter_dtype, dtype: those of the dropout, of the factors and of the result.
    """

    x: TensorMeta
    addend: TensorMeta | None
    a: TensorMeta
    b: TensorMeta
    scale: float
    p: float
    given: torch.dtype
    dropout_dtype: torch.dtype
    adapter_dtype: torch.dtype
    dtype: torch.dtype
    kernel: Kernel


def plan_for(layer: LayerMeta) -> AdapterPlan:
    x, addend, a, b, *_ = layer
    y = x._replace(shape=(*x.shape[:-1], b.shape[0])).dense()
    # Triton's products of fp32 are either less exact or slower than cuBLAS's.
    is_half = layer.adapter_dtype in host.HALF and layer.dtype is layer.given is layer.adapter_dtype
    fits = a.shape[0] <= _LARGEST_RANK and math.prod(x.shape[:-1]) * a.shape[0] < 2**30
    result = addend if addend and addend.shape == y.shape else y
    is_readable = all(map(host.can_read, [x, y, a, result])) and host.is_dense(b)
    if is_half and fits and is_readable:
        if host.lacks_tensor_cores(layer.kernel, x.device):
            return AdapterPlan(layer, LoraReason.NO_TENSOR_CORES)
        if (plan := KernelPlan(layer)).is_built:
            return plan
    return AdapterPlan(layer)


class AdapterPlan:
    """The low-rank matmuls are PyTorch's. Only the dropout may be a kernel of ours."""

    multiplies_in_kernels = False

    def __init__(self, layer: LayerMeta, matmul_outcome: Outcome = None) -> None:
        self.layer, self.matmul_outcome, x = layer, matmul_outcome, layer.x
        (self.rank, self.width), self.out = layer.a.shape, layer.b.shape[0]
        self.rows = math.prod(x.shape[:-1])
        self.b_at = self.rank * self.width
        self.low_at = self.b_at + self.rank * self.out
        size = self.low_at + self.rank * self.rows
        self.new_factors = host.allocator((size,), layer.adapter_dtype, x.device)
        self.new_y = host.allocator((*x.shape[:-1], self.out), layer.dtype, x.device)
        product = (self.rank, (0, self.low_at)) if self.multiplies_in_kernels else ()
        settings = dropout.Settings(
            layer.p, layer.dropout_dtype, layer.adapter_dtype, layer.kernel, *product
        )
        self.dropout = dropout.Dropout(x, settings) if layer.p else None
        # Where PEFT saves a cast, the caller is free to write to the input afterwards.
        self.copies = layer.given is x.dtype and layer.dropout_dtype is not x.dtype

    def split(self, factors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`a`, `b.T` and `low`."""
        a, b, low = factors.tensor_split((self.b_at, self.low_at))
        return a.view(self.rank, -1), b.view(self.rank, -1), low.view(-1, self.rank)

    def mask(self, data: Tensor) -> Mask:
        assert self.dropout is not None
        return Mask(data, self.dropout.scale, self.layer.kernel)

    def down(
        self,
        x: Tensor,
        given: Tensor,
        a: Tensor,
        b: Tensor,
        needs_mask: bool,
        needs_rows: bool,
        drawn: Drawn | None,
    ) -> Down:
        """`given` is the cast of `x`, and `drawn` its dropout if PyTorch has drawn that already."""
        own_a, own_b, low = self.split(factors := self.new_factors())
        own_a.copy_(a.detach())
        own_b.copy_(b.detach().t())
        ours = mask = None
        if self.dropout:
            ours = None if drawn else self.dropout.on_triton(x, None, needs_mask)
            dropped, mask = drawn or ours or self.dropout.in_pytorch(x)
        else:
            dropped = given.detach().to(self.layer.adapter_dtype, copy=needs_rows and self.copies)
        torch.mm(dropped.reshape(self.rows, -1), own_a.t(), out=low)
        return factors, dropped, mask, ours is not None

    def up(self, y: Tensor, factors: Tensor, addend: Tensor | None) -> None:
        """Writes `addend + low @ b.T * scale`. The addend has the shape of `y`, or is `y`."""
        (_, b, low), out, scale = self.split(factors), y.view(self.rows, -1), self.layer.scale
        if addend is not None:
            addend = addend.reshape(-1, self.out)
        if y.dtype is not low.dtype:
            product = torch.mm(low, b).mul_(scale)
            out.copy_(product if addend is None else product + addend)
        elif addend is None:
            out.addmm_(low, b, beta=0, alpha=scale)
        else:
            torch.addmm(addend, low, b, alpha=scale, out=out)

    def backward(self, given: Tensors, wanted: tuple[bool, bool, bool]) -> Backward | None:
        """Kernels for the `wanted` of `dx`, `da` and `db`, if they can read these tensors.

        Those are `dy`, `dropout(x)`, the factors and the mask's data. `dx` is the adapter's part.
        """
        return None


class KernelPlan(AdapterPlan):
    """Everything runs in our kernels, whose launch overhead is a fraction of a PyTorch call's."""

    multiplies_in_kernels = True

    def __init__(self, layer: LayerMeta) -> None:
        super().__init__(layer)
        rows, adapter_dtype, adds = self.rows, layer.adapter_dtype, bool(layer.addend)
        dtypes = layer.a.dtype, layer.b.dtype, adapter_dtype
        self._cast = self._bind(launches.cast, self.width, self.out, self.rank, *dtypes)
        at = (self.b_at, self.low_at)
        self._up = self._bind(
            launches.up, rows, self.out, self.rank, at, adapter_dtype, layer.scale, False, adds
        )
        self.is_built = bool(self._cast and self._up)
        self._new_rows = host.allocator(layer.x.shape, adapter_dtype, layer.x.device)
        self._downs: dict[bool, Any] = {}
        self._backwards: LayoutCache[tuple[Backward | None]] = LayoutCache()

    def _bind(self, describe: Callable[..., Any], *settings: object) -> Any:
        return host.bind(describe, self.layer.kernel, self.layer.x.device, *settings)

    def _bind_down(self, width: int, at: tuple[int, int], copies: bool, scale: float) -> Any:
        adapter_dtype = self.layer.adapter_dtype
        sizes = self.rows, width, self.rank, at
        return self._bind(launches.down, *sizes, adapter_dtype, adapter_dtype, False, copies, scale)

    def down(
        self,
        x: Tensor,
        given: Tensor,
        a: Tensor,
        b: Tensor,
        needs_mask: bool,
        needs_rows: bool,
        drawn: Drawn | None,
    ) -> Down:
        self._cast((a, b, factors := self.new_factors()))
        mask, copies = None, False
        if not self.dropout:
            copies = needs_rows and self.copies
        elif not drawn and (ours := self.dropout.on_triton(x, factors, needs_mask, needs_rows)):
            return factors, *ours, True
        else:
            given, mask = drawn or self.dropout.in_pytorch(x)
        if copies not in self._downs:
            self._downs[copies] = self._bind_down(self.width, (0, self.low_at), copies, 1.0)
        dropped = self._new_rows() if copies else given.detach()
        if run := self._downs[copies]:
            run((given, None, dropped, factors, factors), *_NO_DRAW)
        else:
            own_a, _, low = self.split(factors)
            torch.mm(dropped.copy_(given.detach()).view(self.rows, -1), own_a.t(), out=low)
        return factors, dropped, mask, True

    def up(self, y: Tensor, factors: Tensor, addend: Tensor | None) -> None:
        self._up((factors, factors, None, addend, y))

    def backward(self, given: Tensors, wanted: tuple[bool, bool, bool]) -> Backward | None:
        # Saved-tensor hooks may have moved the saved tensors, so their layouts are checked again.
        if found := self._backwards.get(given, wanted):
            return found[0]
        if (metas := describe(given)) is None:
            return None
        dtypes, device = (*[self.layer.adapter_dtype] * 3, torch.int8), self.layer.x.device
        is_readable = all(
            not meta or (host.is_dense(meta) and (meta.dtype, meta.device) == (dtype, device))
            for meta, dtype in zip(metas, dtypes, strict=True)
        )
        # Our kernel parallelises over columns only. On tall inputs, cuBLAS's split-K wins.
        is_tall = self.rows > max(8 * (self.width + self.out), 2**11)
        built = self._bind_backward(*wanted) if is_readable else None
        return self._backwards.put(given, metas, wanted, (None if is_tall else built,))[0]

    def _bind_backward(self, for_x: bool, for_a: bool, for_b: bool) -> Backward | None:
        layer, rows, width, rank = self.layer, self.rows, self.width, self.rank
        adapter_dtype, device, runs = layer.adapter_dtype, layer.x.device, {}
        if for_x or for_a:
            runs["dlow"] = self._bind_down(self.out, (self.b_at, 0), False, layer.scale)
        if for_x:
            masking = (self.dropout.scale, True) if self.dropout else (1.0, False)
            runs["dx"] = self._bind(launches.up, rows, width, rank, (0, 0), adapter_dtype, *masking)
        if for_a or for_b:
            sizes = rows, width, self.out, rank, self.low_at
            dtypes = layer.a.dtype if for_a else None, layer.b.dtype if for_b else None
            runs["factors"] = self._bind(
                launches.factor_gradients, *sizes, adapter_dtype, *dtypes, layer.scale
            )
        if not all(runs.values()):
            return None
        to_low, to_x, to_factors = map(runs.get, ("dlow", "dx", "factors"))
        new_low = host.allocator((rows, rank), adapter_dtype, device)
        new_a, new_b = [host.allocator(m.shape, m.dtype, device) for m in (layer.a, layer.b)]
        new_x = self._new_rows

        def backward(dy: Tensor, dropped: Tensor | None, factors: Tensor, mask: Any) -> Any:
            dlow = dx = None
            if to_low:
                to_low((dy, None, None, factors, dlow := new_low()), *_NO_DRAW)
            if to_x:
                to_x((dlow, factors, mask, None, dx := new_x()))
            da, db = new_a() if for_a else None, new_b() if for_b else None
            if to_factors:
                to_factors((dy, factors, dlow, dropped, da, db))
            return dx, da, db

        return backward
