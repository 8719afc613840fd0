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
from normswap.lora.tiles import Partials
from normswap.reasons import Outcome
from normswap.runtime import launcher
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.spec import Kernel

_LARGEST_RANK = 64
"""The largest rank whose tiles fit in shared memory."""
_NO_DRAW = (0, 0, 0, 0)
_NO_PARTIALS = Partials(0, 0)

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
        self.new_factors = launcher.allocator((size,), layer.adapter_dtype, x.device)
        self.new_y = launcher.allocator((*x.shape[:-1], self.out), layer.dtype, x.device)
        rank = self.rank if self.multiplies_in_kernels else 0
        settings = dropout.Settings(
            layer.p, layer.dropout_dtype, layer.adapter_dtype, layer.kernel, rank
        )
        self.dropout = dropout.Dropout(x, settings) if layer.p else None
        # Where PEFT saves a cast, the caller is free to write to the input afterwards.
        self.copies = layer.given is x.dtype and layer.dropout_dtype is not x.dtype
        is_narrowed = x.dtype is torch.float32 and layer.given in host.HALF
        self.adds_dx_in_fp32 = is_narrowed and bool(layer.p) and not self.multiplies_in_kernels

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
            ours = None if drawn else self.dropout.on_triton(x, needs_mask=needs_mask)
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
        low = launches.down_partials(rows, self.width, self.rank)
        self._new_partials = self._partials(low)
        self._sum = self._bind(
            launches.add_up, self.rank, low, _NO_PARTIALS, adapter_dtype, None, 1.0, self.low_at
        )
        self.is_built = bool(self._cast and self._up and self._sum)
        self._new_rows = launcher.allocator(layer.x.shape, adapter_dtype, layer.x.device)
        self._downs: dict[bool, Any] = {}
        self._backwards: LayoutCache[tuple[Backward | None]] = LayoutCache()

    def _bind(self, describe: Callable[..., Any], *settings: object) -> Any:
        return host.bind(describe, self.layer.kernel, self.layer.x.device, *settings)

    def _partials(self, shape: Partials) -> Callable[[], Tensor]:
        return launcher.allocator(shape, torch.float32, self.layer.x.device)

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
        partials, mask, copies = self._new_partials(), None, False
        if not self.dropout:
            copies = needs_rows and self.copies
        elif not drawn and (
            ours := self.dropout.on_triton(x, factors, partials, needs_mask, needs_rows)
        ):
            self._sum((partials, factors))
            return factors, *ours, True
        else:
            given, mask = drawn or self.dropout.in_pytorch(x)
        if copies not in self._downs:
            sizes, dtype = (self.rows, self.width, self.rank), self.layer.adapter_dtype
            self._downs[copies] = self._bind(launches.down, *sizes, dtype, dtype, False, copies)
        dropped = self._new_rows() if copies else given.detach()
        if run := self._downs[copies]:
            run((given, None, dropped, factors, partials), *_NO_DRAW)
            self._sum((partials, factors))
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
        built = self._bind_backward(*wanted) if is_readable else None
        return self._backwards.put(given, metas, wanted, (built,))[0]

    def _bind_backward(self, for_x: bool, for_a: bool, for_b: bool) -> Backward | None:
        for_low = for_x or for_a
        through_b = self._bind_up_backward(for_low, for_b)
        through_a = self._bind_down_backward(for_x, for_a) if for_low else _no_gradients
        if not (through_b and through_a):
            return None

        def backward(dy: Tensor, dropped: Tensor | None, factors: Tensor, mask: Any) -> Any:
            dlow, db = through_b(dy, factors)
            return *through_a(dlow, dropped, factors, mask), db

        return backward

    def _bind_up_backward(self, for_low: bool, for_b: bool) -> Callable[..., Any] | None:
        """From `dy` to `dlow` and `db`."""
        layer, sizes, dtype = self.layer, (self.rows, self.out, self.rank), self.layer.adapter_dtype
        at, shapes = (self.b_at, self.low_at), launches.up_backward_partials(*sizes)
        dtypes = dtype if for_low else None, layer.b.dtype if for_b else None
        multiply = self._bind(launches.up_backward, *sizes, at, dtype, for_low, for_b)
        add_up = self._bind(launches.add_up, self.rank, *shapes, *dtypes, layer.scale)
        new_low_partials, new_b_partials = map(self._partials, shapes)
        new_low = launcher.allocator((self.rows, self.rank), dtype, layer.x.device)
        new_b = launcher.allocator(layer.b.shape, layer.b.dtype, layer.x.device)

        def backward(dy: Tensor, factors: Tensor) -> Any:
            low_partials, dlow = (new_low_partials(), new_low()) if for_low else (None, None)
            b_partials, db = (new_b_partials(), new_b()) if for_b else (None, None)
            multiply((dy, factors, low_partials, b_partials))
            add_up((low_partials, dlow, b_partials, db))
            return dlow, db

        return backward if multiply and add_up else None

    def _bind_down_backward(self, for_x: bool, for_a: bool) -> Callable[..., Any] | None:
        """From `dlow` to `dx` and `da`."""
        layer, sizes = self.layer, (self.rows, self.width, self.rank)
        masking = (self.dropout.scale, True) if self.dropout else ()
        settings = *sizes, layer.adapter_dtype, for_x, for_a, *masking
        shape = launches.down_backward_partials(*sizes)
        multiply = self._bind(launches.down_backward, *settings)
        sums = self.rank, _NO_PARTIALS, shape, None, layer.a.dtype
        add_up = self._bind(launches.add_up, *sums) if for_a else None
        new_partials, new_x = self._partials(shape), self._new_rows
        new_a = launcher.allocator(layer.a.shape, layer.a.dtype, layer.x.device)

        def backward(dlow: Tensor, dropped: Tensor | None, factors: Tensor, mask: Any) -> Any:
            dx = new_x() if for_x else None
            partials, da = (new_partials(), new_a()) if for_a else (None, None)
            multiply((dlow, factors, mask, dx, dropped, partials))
            if add_up:
                add_up((None, None, partials, da))
            return dx, da

        return backward if multiply and (add_up or not for_a) else None


def _no_gradients(*_: object) -> tuple[None, None]:
    return None, None
