"""One call of a LoRA layer: whether it can be fused, in which dtypes, and what it keeps."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from normswap.integrations import peft
from normswap.layout import PLAIN_TYPES
from normswap.lora import down, node
from normswap.lora.mask import Mask
from normswap.reasons import Outcome, Reason
from normswap.runtime import backend, latest
from normswap.runtime.cached_cast import LINEAR_FORWARD, take_cast
from normswap.runtime.modes import as_at_first, autocast_dtype, blocking_mode_now, device_type
from normswap.runtime.recompute import Layout, Recomputation
from normswap.spec import Kernel
from normswap.torch_internals import (
    checkpoint_of,
    dispatch_mode_count,
    dispatch_modes,
    has_foreign_hooks,
    lazy_clone,
    saved_tensor_handles,
    saved_tensor_hooks,
    weight_and_bias,
)

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class FusedLora:
    """`outcome` is that of the latest call. A fused call may need no kernel of ours."""

    kernel: Kernel
    outcome: Outcome = Reason.NOT_RUN
    is_on_triton = False

    def run(self, layer: nn.Module, x: Any) -> Tensor | None:
        """The layer's result, or `None` if PEFT's code is to run."""
        adapter = peft.active_adapter(layer)
        if not isinstance(adapter, peft.Adapter):
            self.outcome = adapter
            return None
        self.outcome = reason = self._why_not(layer, adapter, x)
        if reason:
            return None
        autocast = autocast_dtype(device_type(x))
        dtype = _computed_in(x.dtype, autocast)
        base = _base_tensors(adapter.base, x, autocast)
        if adapter.is_disabled:
            self.outcome = Reason.ADAPTERS_DISABLED
            if base is None:
                return None
            return node.run_without_adapter(_cast(x, dtype, adapter.base), *base)
        if base is not None:
            return self._fuse(adapter, x, *base, dtype, autocast)
        result = adapter.base(x)
        if not _is_plain(result, x.device) or result.shape != (*x.shape[:-1], adapter.b.shape[0]):
            self.outcome = Reason.NOT_PLAIN
            return peft.add_adapter(adapter, x, result)
        dtype = adapter.result_dtype(result.dtype, _computed_in(adapter.a.dtype, autocast))
        return self._fuse(adapter, x, None, result, dtype, autocast)

    def _why_not(self, layer: nn.Module, adapter: peft.Adapter, x: Any) -> Outcome:
        if reason := as_at_first(id(layer), _why_watched(adapter)):
            return reason
        if not _is_plain(x):
            return Reason.NOT_PLAIN
        device, a, b = x.device, adapter.a, adapter.b
        if reason := backend.why_not_triton(self.kernel, device):
            return reason
        if not (_is_plain(a, device) and _is_plain(b, device)):
            return Reason.ADAPTER_NOT_PLAIN
        if not (x.numel() and a.numel() and b.numel()):
            return Reason.NO_DATA
        if x.shape[-1:] != a.shape[1:] or b.shape[1:] != a.shape[:1]:
            return Reason.SHAPES(tuple(x.shape), tuple(a.shape))
        if x.is_inference() and is_grad_enabled():
            return Reason.INFERENCE_TENSOR
        if adapter.input_dtype(x) is a.dtype is b.dtype:
            return None
        autocast = autocast_dtype(device.type)
        dtypes = {_computed_in(d, autocast) for d in (adapter.input_dtype(x), a.dtype, b.dtype)}
        return Reason.ADAPTER_DTYPES if len(dtypes) > 1 else None

    def _fuse(
        self,
        adapter: peft.Adapter,
        x: Tensor,
        weight: Tensor | None,
        addend: Tensor | None,
        dtype: torch.dtype,
        autocast: torch.dtype | None,
    ) -> Tensor:
        narrow, drawn_in = _computed_in(adapter.a.dtype, autocast), adapter.input_dtype(x)
        output = latest.unchanged(x)
        given = _cast(x, _computed_in(x.dtype, autocast), adapter.parts[0])
        recomputation = output.recomputation if output else None
        if recomputation and not recomputation.replaces(given):
            recomputation = None

        a, keeps = adapter.a.to(narrow), _keeps_saved_tensors()
        needs_rows = keeps and a.requires_grad and not recomputation
        if adapter.p:
            settings = (adapter.p, drawn_in, self.kernel, keeps, needs_rows)
            first = down.with_dropout(x.detach(), a, *settings)
        else:
            # Where PEFT saves a cast, the caller is free to write to the input afterwards.
            copies = needs_rows and given is x and drawn_in is not x.dtype
            first = down.without_dropout(given.detach(), a, copies, self.kernel)
        if output:
            # Our kernel only reads `x`, but asking for its address clears the mark.
            lazy_clone(output.alias)
        self.is_on_triton = first.is_on_triton

        operands = node.Operands(given, weight, addend, a, adapter.b.to(narrow))
        y = node.run(operands, first, adapter.scale, dtype)
        if recomputation and y.grad_fn:
            _drop_inputs(y, given, recomputation, first.mask, narrow)
        return y


def _why_watched(adapter: peft.Adapter) -> Outcome:
    """What would have to see the calls that we skip."""
    if reason := blocking_mode_now():
        return reason
    if dispatch_mode_count():
        # FLOP counters and selective checkpoints know a linear layer by its operator.
        return Reason.MODE(type(dispatch_modes()[0]).__name__)
    for part in adapter.parts:
        if "forward" in part.__dict__ or has_foreign_hooks(part):
            return Reason.ADAPTER_HOOKED
    return None if nn.Linear.forward is LINEAR_FORWARD else Reason.REPLACED("nn.Linear.forward")


def _is_plain(tensor: Any, device: torch.device | None = None) -> bool:
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.dtype in _FLOATS
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and (device is None or tensor.device == device)
    )


def _computed_in(dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    return autocast if autocast and dtype is not torch.float64 else dtype


def _cast(x: Tensor, dtype: torch.dtype, linear: nn.Module) -> Tensor:
    """`x.to(dtype)`, which the norm that made `x` may have written already."""
    if x.dtype is dtype:
        return x
    cached = take_cast(linear, (x,))
    return x.to(dtype) if cached is None else cached


def _base_tensors(
    base: nn.Module, x: Tensor, autocast: torch.dtype | None
) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias as its matmul reads them, or `None` if it has to be called."""
    if type(base) is not nn.Linear or "forward" in vars(base):
        return None
    if as_at_first(id(base), Reason.HOOKED if has_foreign_hooks(base) else None):
        return None
    (weight, bias), dtype = weight_and_bias(base), _computed_in(x.dtype, autocast)
    for tensor in (weight,) if bias is None else (weight, bias):
        if not _is_plain(tensor, x.device) or _computed_in(tensor.dtype, autocast) is not dtype:
            return None
    weight = weight if weight.dtype is dtype else weight.to(dtype)
    return weight, None if bias is None else bias.to(dtype)


def _keeps_saved_tensors() -> bool:
    """A checkpoint's first run drops all that it is given."""
    if not is_grad_enabled():
        return False
    hooks = saved_tensor_hooks(True)
    checkpoint = hooks and checkpoint_of(hooks[0])
    return not checkpoint or checkpoint.is_recomputing


def _drop_inputs(
    y: Tensor, x: Tensor, recomputation: Recomputation, mask: Mask | None, dtype: torch.dtype
) -> None:
    """`recompute=True`: the node keeps the mask, and gets `x` from the kernel that made it."""

    def dropped(layout: Layout) -> Tensor:
        rows = (again := recomputation.unpack(layout)).reshape(-1, again.shape[-1])
        return mask.apply(rows, dtype) if mask else rows.to(dtype)

    saved, handles = y.grad_fn.saved_tensors, saved_tensor_handles(y.grad_fn)  # type: ignore[union-attr]
    for place, unpack in zip(node.SAVED_INPUTS, (dropped, recomputation.unpack), strict=True):
        if saved[place] is not None:
            handles[place].register_hooks(functools.partial(_kept, recomputation.pack(x)), unpack)


def _kept(layout: Layout, saved: Tensor) -> Layout:
    return layout
