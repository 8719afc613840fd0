"""One low-precision copy of a norm's output, for all the linear layers that read it.

Under autocast a norm returns fp32, and each linear layer would make and save a cast of its own.
The norm's kernel writes one instead, and a pre-hook on those layers hands it to them.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.reasons import Reason
from normswap.runtime import latest
from normswap.runtime.call import run_spec
from normswap.runtime.modes import autocast_dtype, blocking_mode_now, device_type, same_on_recompute
from normswap.spec import Add, Kernel, Operands, Spec
from normswap.torch_internals import (
    direct_apply,
    dispatch_mode_count,
    is_called_plainly,
    parameters_of,
)

LINEAR_FORWARD = nn.Linear.forward
"""As it was before anybody replaced it."""

_ALIASES = 3
"""Of the cast, made at a time: enough for q, k and v."""
_ADDENDS = ("residual", "gate", "shift")
"""Operands with the input's shape, to add up gradients with."""


class CachedCast:
    """Each consumer gets its own alias of `tensor`. `addend` is the fp32 output's, for an add."""

    __slots__ = ("addend", "aliases", "kernel", "tensor")

    def __init__(self, tensor: Tensor, kernel: Kernel) -> None:
        self.tensor, self.kernel = tensor, kernel
        self.aliases: list[Tensor] = []
        self.addend: Tensor | None = None


def take_cast(linear: nn.Module, args: tuple[Tensor, ...]) -> Tensor | None:
    """A linear layer's pre-hook, which trades an output for its cast."""
    if is_compiling() or len(args) != 1:
        return None
    # A selective checkpoint counts operators, and this hook may have come after its first run.
    if dispatch_mode_count() and same_on_recompute(
        (id(linear), "cast"), None, unseen=Reason.HOOKED
    ):
        return None
    if (
        (output := latest.unchanged(y := args[0])) is None
        or (cast := output.cast) is None
        or autocast_dtype(device_type(y)) != cast.tensor.dtype
        or type(parameters_of(linear).get("weight")) is not nn.Parameter
        or not is_called_plainly(linear)
        or type(linear).forward is not LINEAR_FORWARD
        or blocking_mode_now()
    ):
        return None
    if not y.requires_grad:
        return cast.tensor
    if not cast.aliases:
        cast.addend, *cast.aliases = _fan_out(y, cast)
    return cast.aliases.pop()


def as_addend(y: Tensor) -> Tensor:
    """`y` for a residual add. If its cast was read, all its gradients are added in one pass."""
    if (output := latest.unchanged(y)) is None or (cast := output.cast) is None:
        return y
    addend, cast.addend = cast.addend, None
    return y if addend is None else addend


class _FanOut(torch.autograd.Function):
    """From `y` to an alias of it and some of its cast, whose gradients it adds up in fp32."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, cast: CachedCast) -> object:
        ctx.kernel = cast.kernel
        ctx.set_materialize_grads(False)
        return y.detach(), *[cast.tensor.detach() for _ in range(_ALIASES)]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        present = [gradient for gradient in gradients if gradient is not None]
        if len(present) < 2:
            return present[0] if present else None, None
        operands = Operands(present[0], **dict(zip(_ADDENDS, present[1:], strict=False)))
        return run_spec(_sum_spec(len(present) - 1, present[0].ndim), ctx.kernel, operands), None


_fan_out = direct_apply(_FanOut)


@functools.cache
def _sum_spec(count: int, rank: int) -> Spec:
    return Spec((rank - 1,), torch.float32, epilogue=tuple(map(Add, _ADDENDS[:count])))
