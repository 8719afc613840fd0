"""Running a norm on the local shards of DTensors."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from normswap.layout import dense_strides, memory_order
from normswap.runtime.autograd import Plan
from normswap.spec import PER, Operands, Per, Results


class Sharded(NamedTuple):
    """A plan for one call. It runs on the shards `local`, and splits its results as `like` is."""

    plan: Plan
    local: Operands
    like: Any

    def run(self, operands: object) -> Results:
        y, total, *_ = self.plan.run(self.local)
        total = None if total is None else _from_local(total, self.like)
        return Results(_from_local(y, self.like), total)


def is_dtensor(x: Tensor) -> bool:
    # Nobody holds a DTensor without having imported its module, which takes long to import.
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def to_local(operands: Operands, whole_axes: Sequence[int]) -> Operands | None:
    """This rank's shards, or `None` unless they hold whole rows and whole parameters."""
    dt: Any = sys.modules["torch.distributed.tensor"]
    x: Any = operands.x
    splits_rows = [type(p) is dt.Shard and p.dim % x.ndim not in whole_axes for p in x.placements]
    if not all(
        split or p.is_replicate() for split, p in zip(splits_rows, x.placements, strict=True)
    ):
        return None

    replicated = tuple(dt.Replicate() for _ in splits_rows)
    # Each rank sees only its own rows, so a parameter's gradient is a share of the sum.
    shares = [dt.Partial() if split else dt.Replicate() for split in splits_rows]
    local: dict[str, Any] = {}
    for name, tensor in operands._asdict().items():
        if tensor is None:
            continue
        has_rows = PER[name] is Per.ELEMENT
        if not isinstance(tensor, dt.DTensor) or tensor.device_mesh != x.device_mesh:
            return None
        if tensor.placements != (x.placements if has_rows else replicated):
            return None
        if has_rows and tensor.shape != x.shape:
            return None
        shard = tensor.to_local(grad_placements=None if has_rows else shares)
        # After a redistribution, the shard is a subclass that stands for a pending collective.
        local[name] = shard if type(shard) is Tensor else shard.view_as(shard).clone()
    return Operands(**local)


def _from_local(local: Tensor, like: Any) -> Tensor:
    """A result on this rank as a DTensor that is split as `like` is."""
    strides = dense_strides(like.shape, memory_order(local.shape, local.stride()))
    return type(like).from_local(
        local, like.device_mesh, like.placements, run_check=False, shape=like.shape, stride=strides
    )
