"""The weight of a 4-bit base layer, for one call. It is dequantised anew for each matmul."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normswap.integrations import bitsandbytes
from normswap.layout import PLAIN_TYPES, describe
from normswap.lora.host import is_backward_watched
from normswap.lora.reasons import LoraReason
from normswap.reasons import Fallback, Outcome, Unsupported
from normswap.recognize.trust import home_of
from normswap.runtime.cache import LayoutCache
from normswap.runtime.modes import autocast_dtype, device_type, same_on_recompute
from normswap.spec import Kernel
from normswap.torch_internals import (
    dispatch_mode_count,
    is_called_plainly,
    weight_and_bias,
    without_modes,
)

if TYPE_CHECKING:
    from normswap.lora.quantised.plan import WeightPlan

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Computes what `F.linear` does."""

_plans: defaultdict[object, LayoutCache[WeightPlan | Fallback]] = defaultdict(LayoutCache)
"""Keyed by the weight's shape, so that identical layers hit the same most recent entry."""


@dataclass(slots=True)
class QuantisedWeight:
    """A node keeps this as an attribute, as bitsandbytes does: no saved-tensor hook copies it."""

    plan: WeightPlan
    packed: bitsandbytes.Packed
    state: Any
    bias: Tensor | None

    def for_forward(self) -> Tensor:
        if not dispatch_mode_count():
            return self.plan.forward(self.packed)
        # A selective checkpoint must not keep it.
        with without_modes():
            return self.plan.forward(self.packed)

    def for_backward(self) -> Tensor:
        if is_backward_watched():
            return bitsandbytes.dequantise(self.packed.codes, self.state).to(self.plan.meta.dtype)
        return self.plan.backward(self.packed)

    def linear(self, x: Tensor, product: Product = F.linear) -> Tensor:
        """The base layer's result on its own, which has the dtype of `x`."""
        dtype = self.plan.meta.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Linear.apply(x.to(dtype), bias, self, product).to(x.dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: QuantisedWeight, product: Product
    ) -> Tensor:
        ctx.weight = weight
        y = product(x, weight.for_forward(), bias)
        # The caller may write neither to what a selective checkpoint keeps, nor to a view.
        return y.clone() if dispatch_mode_count() else y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        for_x, for_bias, _, _ = ctx.needs_input_grad
        dx = dy @ ctx.weight.for_backward() if for_x else None
        return dx, dy.sum_to_size(dy.shape[-1]) if for_bias else None, None, None


def weight_of(base: Any, x: Tensor, kernel: Kernel) -> QuantisedWeight | Fallback:
    """The weight of a 4-bit layer, or why that layer is to be called."""
    if reason := same_on_recompute(id(base), _why_called(base)):
        return reason
    bias = weight_and_bias(base)[1]
    is_plain = bias is None or type(bias) in PLAIN_TYPES
    if not is_plain or (found := bitsandbytes.read(base)) is None:
        return LoraReason.WEIGHT_FORMAT
    (packed, stored, state), compute = found, base.compute_dtype
    if x.shape[-1:] != state.shape[1:] or not x.is_floating_point():
        return LoraReason.WEIGHT_INPUT
    if kernel is Kernel.AUTO:
        if bitsandbytes.multiplies_packed(x, compute, base.out_features, stored.block):
            return LoraReason.FEW_ROWS
    plans = _plans[state.shape]
    context = stored, compute, autocast_dtype(device_type(x)), x.device, kernel
    if (plan := plans.get(packed, context)) is None:
        # This imports Triton.
        from normswap.lora.quantised.plan import Settings, plan_for

        if (metas := describe(packed)) is None:
            return LoraReason.WEIGHT_FORMAT
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return LoraReason.FIRST_IN_CAPTURE
        try:
            plan = plan_for(tuple(state.shape), metas, Settings(*context))
        except Unsupported as error:
            plan = error.fallback
        plans.put(packed, metas, context, plan)
    return plan if isinstance(plan, Fallback) else QuantisedWeight(plan, packed, state, bias)


def _why_called(base: nn.Module) -> Outcome:
    if not is_called_plainly(base):
        return LoraReason.BASE_HOOKED
    for function in bitsandbytes.functions_of(base):
        if not home_of(function).startswith("bitsandbytes."):
            return LoraReason.BASE_REPLACED
    return None if bitsandbytes.is_settled(base) else LoraReason.UNSETTLED
