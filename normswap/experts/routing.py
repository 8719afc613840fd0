"""Sorting the tokens' choices by expert, without waiting for the GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from normswap.torch_internals import backward_keeps_graph


class Routing(NamedTuple):
    """A token's choices are numbered in a row. Sorted by expert, each is a row of the matmuls.

    Attributes:
        order, experts: each row's choice, and its expert.
        place: each choice's row.
        ends: where each expert's rows end.
    """

    order: Tensor
    place: Tensor
    experts: Tensor
    ends: Tensor


def route(choices: Tensor, weights: Tensor, count: int) -> tuple[Routing, Tensor]:
    """The routing, and the weights by choice.

    A choice past the last expert goes to the last one with no weight, so that a grouped matmul
    leaves no row unwritten.
    """
    choices = choices.reshape(-1)
    known = choices.clamp(0, count - 1)
    # A radix sort takes a pass for each byte.
    keys = known.to(torch.int16 if count < 2**15 else torch.int32)
    experts, order = keys.sort(stable=True)
    numbers = torch.arange(max(len(order), count), device=order.device)
    place = torch.empty_like(order).scatter_(0, order, numbers)
    ends = torch.searchsorted(experts, numbers[:count].to(keys.dtype), right=True, out_int32=True)
    return Routing(order, place, experts, ends), weights.reshape(-1).masked_fill(
        known != choices, 0
    )


class SavedRouting:
    """A routing for one node's backward, which is saved now and not when that node is made.

    A checkpoint's second run stops at the last tensor that is saved. It so skips the last matmul.
    """

    def __init__(self, routing: Routing | None) -> None:
        self.now, self._holder = routing, None
        if routing and is_grad_enabled():
            self._holder = _Holder.apply(torch.empty(0, device="cpu", requires_grad=True), *routing)

    def take(self) -> Routing | None:
        """For the forward."""
        routing, self.now = self.now, None
        return routing

    def saved(self) -> Routing | None:
        """For the backward, after which it goes, and with it a checkpoint's inputs."""
        holder = self._holder
        self._holder = holder if backward_keeps_graph() else None
        return None if holder is None else Routing(*holder.grad_fn.saved_tensors)


class _Holder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.view(0)
