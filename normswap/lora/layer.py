"""One call of a LoRA layer: whether it can be fused, in which dtypes, and what it keeps."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn

from normswap.layout import PLAIN_TYPES, TensorMeta, describe
from normswap.lora import node, peft
from normswap.lora.reasons import LoraReason
from normswap.reasons import Fallback, Outcome, Reason
from normswap.runtime import backend, latest
from normswap.runtime.cache import LayoutCache
from normswap.runtime.cached_cast import LINEAR_FORWARD, take_cast
from normswap.runtime.modes import (
    autocast_dtype,
    blocking_mode_now,
    device_type,
    keeps_saved_tensors,
    same_on_recompute,
)
from normswap.runtime.recompute import Layout, Recomputation
from normswap.spec import Kernel
from normswap.torch_internals import (
    dispatch_mode_count,
    dispatch_modes,
    is_called_plainly,
    lazy_clone,
    saved_tensor_handles,
    weight_and_bias,
)

if TYPE_CHECKING:
    from normswap.lora.plan import AdapterPlan

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SKIPPED = (LINEAR_FORWARD, nn.Dropout.forward, F.linear, F.dropout)
"""The functions that PEFT's code would call, as they were before anybody replaced them."""
_CALL_BASE = Reason.NOT_PLAIN
"""In place of a plan, if the base layer's tensors stand in the way, or the result that it gave."""

_plans: defaultdict[object, LayoutCache[AdapterPlan | Fallback]] = defaultdict(LayoutCache)
"""By the adapter's shapes, so that a layer meets the plan that its sibling has just used."""


class FusedLora:
    """`outcome` is that of the latest call. A fused call may need no kernel of ours."""

    kernel: Kernel
    outcome: Outcome = Reason.NOT_RUN
    is_on_triton = False
    _was_watched = False

    def run(self, layer: nn.Module, x: Any) -> Tensor | None:
        """The layer's result, or `None` if PEFT's code is to run."""
        adapter = peft.active_adapter(layer)
        if not isinstance(adapter, peft.Adapter):
            self.outcome = adapter
            return None
        self.outcome = same_on_recompute(id(layer), _why_watched(adapter)) or _why_not(
            x, self.kernel
        )
        if not adapter.is_disabled:
            self._was_watched = bool(self.outcome)
        elif self._was_watched and not is_grad_enabled():
            # A reference pass must round as the policy's did, which ran PEFT's code.
            self.outcome = self.outcome or Reason.ADAPTERS_DISABLED
        if self.outcome:
            return None
        base, output, weight, addend = adapter.base, latest.unchanged(x), None, None
        if type(base) is nn.Linear:
            if not same_on_recompute(id(base), None if is_called_plainly(base) else Reason.HOOKED):
                weight, addend = weight_and_bias(base)
        plan = self._find(adapter, x, weight, addend, output)
        if plan is _CALL_BASE:
            plan, weight = self._find(adapter, x, None, None, output), None
        if isinstance(plan, Fallback):
            self.outcome = plan
            return None
        if weight is not None:
            dtype = plan.layer.dtype
            weight = (weight if weight.dtype is dtype else weight.to(dtype)).t()
            addend = addend if addend is None or addend.dtype is dtype else addend.to(dtype)
        if adapter.is_disabled:
            self.outcome = Reason.ADAPTERS_DISABLED
            if weight is None:
                return None
            return node.run_without_adapter(_cast(x, dtype, base), weight, addend)
        if weight is None:
            addend, output = base(x), latest.unchanged(x)
            # PEFT reads the adapter after the base layer's hooks have run.
            if isinstance(again := peft.active_adapter(layer), peft.Adapter):
                adapter = again
            is_tensor = type(addend) in PLAIN_TYPES
            if not is_tensor or isinstance(
                plan := self._find(adapter, x, None, addend, output), Fallback
            ):
                self.outcome = Reason.NOT_PLAIN
                return peft.add_adapter(adapter, x, addend)
        return self._fuse(plan, adapter, x, weight, addend, output)

    def _find(
        self, adapter: peft.Adapter, x: Tensor, weight: Any, addend: Any, output: Any
    ) -> AdapterPlan | Fallback:
        _, a, b, scale, p, _, _, casts_input, casts_result = adapter
        if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
            return Reason.ADAPTER_NOT_PLAIN
        tensors, plans = (x, weight, addend, a, b), _plans[a.shape, b.shape]
        autocast = autocast_dtype(device_type(x))
        context = (scale, p, casts_input, casts_result, autocast, self.kernel)
        if (found := plans.get(tensors, context)) is None:
            if (metas := describe(tensors)) is None:
                found = _CALL_BASE if describe((a, b)) else Reason.ADAPTER_NOT_PLAIN
            else:
                found = _plan(adapter, metas, autocast, self.kernel)
                plans.put(tensors, metas, context, found)
        if output:
            # Asking for the address of `x` clears its mark.
            lazy_clone(output.alias)
        return found

    def _fuse(
        self,
        plan: AdapterPlan,
        adapter: peft.Adapter,
        x: Tensor,
        weight: Tensor | None,
        addend: Tensor | None,
        output: latest.Output | None,
    ) -> Tensor:
        a, b = adapter.a, adapter.b
        given = _cast(x, plan.layer.given, adapter.parts[0]).contiguous()
        recomputation = output.recomputation if output else None
        if recomputation and not recomputation.replaces(given):
            recomputation = None
        keeps = keeps_saved_tensors()
        down = plan.down(x, given, a, b, keeps, keeps and a.requires_grad and not recomputation)
        if output:
            lazy_clone(output.alias)
        self.is_on_triton = down[3]
        y = node.run(plan, down, given, weight, addend, a, b)
        if recomputation and y.grad_fn:
            _drop_inputs(y, given, recomputation, plan, down[2])
        return y


def _why_watched(adapter: peft.Adapter) -> Outcome:
    """What would have to see the calls that we skip."""
    if reason := blocking_mode_now():
        return reason
    if dispatch_mode_count():
        # FLOP counters and selective checkpoints know a linear layer by its operator.
        return Reason.MODE(type(dispatch_modes()[0]).__name__)
    if not is_called_plainly(*adapter.parts):
        return LoraReason.ADAPTER_HOOKED
    if (now := (nn.Linear.forward, nn.Dropout.forward, F.linear, F.dropout)) == _SKIPPED:
        return None
    return Reason.REPLACED(
        next(a for a, b in zip(_SKIPPED, now, strict=True) if a is not b).__qualname__
    )


def _why_not(x: Any, kernel: Kernel) -> Outcome:
    if type(x) not in PLAIN_TYPES:
        return Reason.NOT_PLAIN
    if x.is_inference() and is_grad_enabled():
        return Reason.INFERENCE_TENSOR
    return backend.why_not_triton(kernel, x.device)


def _plan(
    adapter: peft.Adapter, metas: Sequence[Any], autocast: torch.dtype | None, kernel: Kernel
) -> AdapterPlan | Fallback:
    # This imports Triton.
    from normswap.lora.plan import LayerMeta, plan_for

    def computed_in(dtype: torch.dtype) -> torch.dtype:
        return autocast if autocast and dtype is not torch.float64 else dtype

    def is_plain(meta: TensorMeta) -> bool:
        return meta.dtype in _FLOATS and meta.device == x.device

    x, weight, addend, a, b = metas
    if not is_plain(x):
        return Reason.NOT_PLAIN
    if not (is_plain(a) and is_plain(b)):
        return Reason.ADAPTER_NOT_PLAIN
    if not (x.has_data and a.has_data and b.has_data):
        return Reason.NO_DATA
    if x.shape[-1:] != a.shape[1:] or b.shape[1:] != a.shape[:1]:
        return Reason.SHAPES(x.shape, a.shape)
    dropout_dtype, adapter_dtype = adapter.input_dtype(x.dtype), computed_in(a.dtype)
    if not (computed_in(dropout_dtype) is adapter_dtype is computed_in(b.dtype)):
        return LoraReason.ADAPTER_DTYPES
    dtype = given = computed_in(x.dtype)
    if weight:
        shapes = [(weight, (b.shape[0], a.shape[1])), (addend, b.shape[:1])]
        for meta, shape in shapes[: 1 + bool(addend)]:
            if not is_plain(meta) or (computed_in(meta.dtype), meta.shape) != (dtype, shape):
                return _CALL_BASE
        addend = addend and (addend if addend.dtype is dtype else addend.dense(dtype=dtype))
    elif addend:
        if not is_plain(addend) or addend.shape != (*x.shape[:-1], b.shape[0]):
            return _CALL_BASE
        dtype = adapter.result_dtype(addend.dtype, adapter_dtype)
    settings = float(adapter.scale), adapter.p, given, dropout_dtype, adapter_dtype, dtype, kernel
    return plan_for(LayerMeta(x, addend, a, b, *settings))


def _cast(x: Tensor, dtype: torch.dtype, linear: nn.Module) -> Tensor:
    """`x.to(dtype)`, which the norm that made `x` may have written already."""
    if x.dtype is dtype:
        return x
    cached = take_cast(linear, (x,))
    return x.to(dtype) if cached is None else cached


def _drop_inputs(
    y: Any, x: Tensor, recomputation: Recomputation, plan: AdapterPlan, mask: Tensor | None
) -> None:
    """`recompute=True`: the node keeps the mask, and gets `x` from the kernel that made it."""

    def dropped(layout: Layout) -> Tensor:
        again, dtype = recomputation.unpack(layout), plan.layer.adapter_dtype
        return again.to(dtype) if mask is None else plan.mask(mask).apply(again, dtype)

    saved, handles = y.grad_fn.saved_tensors, saved_tensor_handles(y.grad_fn)
    for place, unpack in zip(node.SAVED_INPUTS, (dropped, recomputation.unpack), strict=True):
        if saved[place] is not None:
            handles[place].register_hooks(functools.partial(_kept, recomputation.pack(x)), unpack)


def _kept(layout: Layout, saved: Tensor) -> Layout:
    return layout
