"""One call of a LoRA layer: whether it can be fused, in which dtypes, and what it keeps."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled, nn

from normswap.integrations import bitsandbytes
from normswap.layout import PLAIN_TYPES, TensorMeta, describe
from normswap.lora import node, peft
from normswap.lora.calls import PendingCalls
from normswap.lora.quantised.weight import QuantisedWeight, weight_of
from normswap.lora.reasons import LoraReason
from normswap.lora.recognize import AdapterCall, AdapterFormula, Dtypes, recognize
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.recognize.trust import replaced_dropout, replaced_linear
from normswap.runtime import backend, latest
from normswap.runtime.cache import LayoutCache
from normswap.runtime.modes import (
    autocast_dtype,
    blocking_mode_now,
    device_type,
    is_in_checkpoint,
    keeps_saved_tensors,
    same_on_recompute,
)
from normswap.runtime.recompute import Recomputation
from normswap.spec import FLOAT_DTYPES, Kernel
from normswap.torch_internals import (
    autocast_cast,
    dispatch_mode_count,
    dispatch_modes,
    is_called_plainly,
    is_selective_checkpoint,
    saved_tensor_handles,
    weight_and_bias,
    without_modes,
)

if TYPE_CHECKING:
    from normswap.lora.plan import AdapterPlan

_CALL_BASE = Reason.NOT_PLAIN
"""Returned instead of a plan if the base layer's weight, bias or output cannot be fused."""
_VISIBLE = contextlib.nullcontext()

_plans: defaultdict[object, LayoutCache[AdapterPlan | Fallback]] = defaultdict(LayoutCache)
"""Keyed by the adapter's shapes, so that identical layers hit the same most recent entry."""


class FusedLora:
    """`outcome` is that of the latest call. A fused call may need no kernel of ours.

    `base_outcome` says why the latest fused call left a 4-bit base layer to bitsandbytes.
    """

    kernel: Kernel
    recompute: bool
    outcome: Outcome = Reason.NOT_RUN
    matmul_outcome: Outcome = None
    base_outcome: Outcome = None
    is_on_triton = False
    _formula: AdapterFormula | None = None

    @functools.cached_property
    def _pending(self) -> PendingCalls:
        return PendingCalls()

    def run(self, layer: nn.Module, x: Any) -> Tensor | None:
        """The layer's result, or `None` if PEFT's code is to run."""
        adapter = peft.active_adapter(layer)
        if not isinstance(adapter, peft.Adapter):
            self.outcome = adapter
            return None
        reason = same_on_recompute(id(layer), _why_watched(adapter))
        self.outcome = reason or _why_not(x, self.kernel)
        if self.outcome:
            return None
        base, output = adapter.base, self._output(x)
        quantised = self._quantised(base, x)
        weight, addend = _operands(base, quantised, x)
        plan = self._find(layer, adapter, x, weight, addend)
        if plan is _CALL_BASE:
            plan, weight = self._find(layer, adapter, x, None, None), None
        if output:
            output.mark()
        if isinstance(plan, Fallback):
            self.outcome = plan
            return None
        if adapter.is_disabled:
            self.outcome = Reason.ADAPTERS_DISABLED
            if weight is None:
                return quantised.linear(x) if quantised else None
            return node.run_without_adapter(plan, x, weight, addend)
        if weight is None:
            addend, output = quantised.linear(x) if quantised else base(x), self._output(x)
            # PEFT reads the adapter after the base layer's hooks have run.
            adapter, plan = peft.active_adapter(layer), Reason.NOT_PLAIN
            if isinstance(adapter, peft.Adapter) and type(addend) in PLAIN_TYPES:
                plan = self._find(layer, adapter, x, None, addend)
            if isinstance(adapter, Fallback) or isinstance(plan, Fallback):
                self.outcome = adapter if isinstance(adapter, Fallback) else Reason.NOT_PLAIN
                return peft.finish(layer, x, addend)
        y, mask = self._fuse(plan, adapter, x, weight, addend, output is not None)
        self.is_on_triton |= quantised is not None
        if output and output.recomputation and y.grad_fn:
            output.mark()
            _drop_inputs(y, x, output.recomputation, plan, mask)
        return y

    def _quantised(self, base: nn.Module, x: Tensor) -> QuantisedWeight | None:
        """The base layer's weight, if it has 4 bits and our kernel is to dequantise it."""
        found = weight_of(base, x, self.kernel) if bitsandbytes.is_4bit(base) else None
        if isinstance(found, QuantisedWeight):
            self.base_outcome = None
            return found
        self.base_outcome = found
        return None

    def _output(self, x: Tensor) -> latest.Output | None:
        """The record of `x`, if `recompute=True` can recompute it."""
        output = latest.unchanged() if self.recompute else None
        return output if output and output() is x else None

    def _find(
        self, layer: nn.Module, adapter: peft.Adapter, x: Tensor, weight: Any, addend: Any
    ) -> AdapterPlan | Fallback:
        name, _, a, b, scale, p, _, _ = adapter
        if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
            return Reason.ADAPTER_NOT_PLAIN
        if (formula := self._formula) is None or formula.holds(layer) is None:
            formula = self._formula = recognize(layer, name)
        dequantised = None
        if isinstance(weight, QuantisedWeight):
            weight, dequantised = None, weight.plan.meta
        tensors, plans = (x, weight, addend, a, b), _plans[a.shape, b.shape]
        autocast = autocast_dtype(device_type(x))
        modes = autocast, torch.is_autocast_enabled()
        context = (formula, name, scale, p, modes, self.kernel, dequantised)
        if (found := plans.get(tensors, context)) is None:
            if (metas := describe(tensors)) is None:
                return _CALL_BASE if describe((a, b)) else Reason.ADAPTER_NOT_PLAIN
            try:
                solve = functools.partial(formula.solve_call, layer)
                operands = metas[0], dequantised or metas[1], *metas[2:]
                found = _plan(adapter, solve, operands, autocast, self.kernel)
            except Unsupported as error:
                found = error.fallback
            plans.put(tensors, metas, context, found)
        return found

    def _fuse(
        self,
        plan: AdapterPlan,
        adapter: peft.Adapter,
        x: Tensor,
        weight: Tensor | QuantisedWeight | None,
        addend: Tensor | None,
        is_recomputed: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the dropout's mask."""
        a, b, dtype = adapter.a, adapter.b, plan.layer.dtype
        # A selective checkpoint gets to see the draw and the wide matmul, and nothing else.
        is_selective = bool(dispatch_mode_count())
        drawn = plan.dropout.in_pytorch(x) if is_selective and plan.dropout else None
        shared, values = None, [a, b]
        with without_modes() if is_selective else _VISIBLE:
            if is_grad_enabled() and self._shares_weights(plan):
                shared = [self._pending.shared_cast(t, plan.layer.adapter_dtype) for t in (a, b)]
                # A shared cast may be stale, and the result must come from what the backward reads.
                values = [shared[0].to(a.dtype), shared[1].to(b.dtype)]
            if isinstance(weight, Tensor):
                if weight.dtype is not dtype:
                    is_trained = weight.requires_grad and is_grad_enabled()
                    weight = autocast_cast(weight) if is_trained else weight.to(dtype)
                weight = weight.t()
            if weight is not None:
                addend = addend if addend is None or addend.dtype is dtype else addend.to(dtype)
            given = (x if x.dtype is plan.layer.given else x.to(plan.layer.given)).contiguous()
            keeps = keeps_saved_tensors()
            needs_rows = keeps and a.requires_grad and not is_recomputed
            down = plan.down(x, given, values[0], values[1], keeps, needs_rows, drawn)
            self.matmul_outcome = plan.matmul_outcome
            self.is_on_triton = down[3]
            operands = weight, addend, a, b, x if plan.adds_dx_in_fp32 else None
            y = node.record(plan, down, shared, self._pending, given, *operands)
        node.fill(y, plan, down[0], given, weight, addend, is_selective)
        return y, down[2]

    def _shares_weights(self, plan: AdapterPlan) -> bool:
        """Whether the node saves `a` and `b` as PEFT does, and not a copy of its own.

        The live weights show a later change to the backward, which in a checkpoint recomputes
        anyway. Casts that outweigh the input are shared while a backward is pending, as in a loop.
        """
        layer = plan.layer
        if layer.a.dtype is layer.b.dtype is layer.adapter_dtype and not is_in_checkpoint():
            return True
        if plan.rank * (plan.width + plan.out) <= plan.rows * plan.width:
            return False
        reason = LoraReason.REPEATED if self._pending.nodes else None
        return same_on_recompute(self, reason) is not None


def _operands(base: nn.Module, quantised: QuantisedWeight | None, x: Tensor) -> tuple[Any, Any]:
    """The base layer's weight and bias, if its matmul may add onto the adapter's product."""
    if quantised:
        # A 4-bit layer casts its result back to the dtype of its input.
        return (quantised, quantised.bias) if x.dtype is quantised.plan.meta.dtype else (None, None)
    if type(base) is nn.Linear:
        if not same_on_recompute(id(base), None if is_called_plainly(base) else Reason.HOOKED):
            return weight_and_bias(base)
    return None, None


def _why_watched(adapter: peft.Adapter) -> Outcome:
    """The mode, hook or replaced function that would miss the calls which fusing skips."""
    if reason := blocking_mode_now():
        return reason
    for mode in dispatch_modes() if dispatch_mode_count() else ():
        if not is_selective_checkpoint(mode):
            # A FLOP counter knows a linear layer by its operator.
            return Reason.MODE(type(mode).__name__)
    if not is_called_plainly(*adapter.parts):
        return LoraReason.ADAPTER_HOOKED
    return replaced_linear() or replaced_dropout()


def _why_not(x: Any, kernel: Kernel) -> Outcome:
    if type(x) not in PLAIN_TYPES:
        return Reason.NOT_PLAIN
    if x.is_inference() and is_grad_enabled():
        return Reason.INFERENCE_TENSOR
    return backend.why_not_triton(kernel, x.device)


def _plan(
    adapter: peft.Adapter,
    solve: Callable[[AdapterCall], Dtypes],
    metas: Sequence[Any],
    autocast: torch.dtype | None,
    kernel: Kernel,
) -> AdapterPlan | Fallback:
    # This imports Triton.
    from normswap.lora.plan import LayerMeta, plan_for

    def computed_in(dtype: torch.dtype) -> torch.dtype:
        return autocast if autocast and dtype is not torch.float64 else dtype

    def is_plain(meta: TensorMeta) -> bool:
        return meta.dtype in FLOAT_DTYPES and meta.device == x.device

    x, weight, addend, a, b = metas
    if not is_plain(x):
        return Reason.NOT_PLAIN
    if not (is_plain(a) and is_plain(b)):
        return Reason.ADAPTER_NOT_PLAIN
    if not (x.has_data and a.has_data and b.has_data):
        return Reason.NO_DATA
    if x.shape[-1:] != a.shape[1:] or b.shape[1:] != a.shape[:1]:
        return Reason.SHAPES(x.shape, a.shape)
    given = base = computed_in(x.dtype)
    if weight:
        shapes = [(weight, (b.shape[0], a.shape[1])), (addend, b.shape[:1])]
        for meta, shape in shapes[: 1 + bool(addend)]:
            if not is_plain(meta) or (computed_in(meta.dtype), meta.shape) != (given, shape):
                return _CALL_BASE
        addend = addend and (addend if addend.dtype is given else addend.dense(dtype=given))
    elif addend:
        if not is_plain(addend) or addend.shape != (*x.shape[:-1], b.shape[0]):
            return _CALL_BASE
        base = addend.dtype
    scale, adapter_dtype = float(adapter.scale), computed_in(a.dtype)
    dtypes = solve(AdapterCall(adapter.name, x, a.dtype, base, adapter_dtype))
    if not (computed_in(dtypes.dropout) is adapter_dtype is computed_in(b.dtype)):
        return LoraReason.ADAPTER_DTYPES
    if weight and dtypes.result is not given:
        return _CALL_BASE
    settings = scale, adapter.p, given, dtypes.dropout, adapter_dtype, dtypes.result, kernel
    return plan_for(LayerMeta(x, addend, a, b, *settings))


def _drop_inputs(
    y: Any, x: Tensor, recomputation: Recomputation, plan: AdapterPlan, mask: Tensor | None
) -> None:
    """`recompute=True`: the node keeps the mask, and gets `x` from the kernel that made it."""

    def dropped(again: Tensor) -> Tensor:
        return again if mask is None else plan.mask(mask).apply(again, plan.layer.adapter_dtype)

    saved, handles = y.grad_fn.saved_tensors, saved_tensor_handles(y.grad_fn)
    for place, then in zip(node.SAVED_INPUTS, (dropped, None), strict=True):
        if saved[place] is not None:
            recomputation.drop(x, saved[place], handles[place], then)
