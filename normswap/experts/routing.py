"""Sorting the tokens' choices by expert, without a host synchronisation."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap.torch_internals import backward_keeps_graph


class Routing(NamedTuple):
    """A choice is an index into the flattened top-k. Sorted by expert, each is a matmul's row.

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

    A choice past the last expert goes to the last one with weight zero, so that the grouped
    matmul writes every row.
    """
    choices = choices.reshape(-1)
    known = choices.clamp(0, count - 1)
    # A radix sort takes a pass for each byte.
    keys = known.to(torch.int16 if count < 2**15 else torch.int32)
    experts, order = keys.sort(stable=True)
    numbers = torch.arange(max(len(order), count), device=order.device)
    place = torch.empty_like(order).scatter_(0, order, numbers)
    ends = torch.searchsorted(experts, numbers[:count].to(keys.dtype), right=True, out_int32=True)
    weights = weights.reshape(-1).masked_fill(known != choices, 0)
    return Routing(order, place, experts, ends), weights


class SavedRouting:
    """Saves a routing for one node's backward, possibly before that node is made.

    A checkpoint's recomputation stops at the last saved tensor, so saving early skips work.
    """

    def __init__(self, routing: Routing | None) -> None:
        self._holder = None
        if routing:
            self._holder = _Holder.apply(torch.empty(0, device="cpu", requires_grad=True), *routing)

    def saved(self) -> Routing | None:
        """Frees the routing, and with it a checkpoint's inputs, unless the graph is retained."""
        holder = self._holder
        self._holder = holder if backward_keeps_graph() else None
        return None if holder is None else Routing(*holder.grad_fn.saved_tensors)


class _Holder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.view(0)
