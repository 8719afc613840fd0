"""What a kernel's output offers the linear layers that read it.

Under autocast a norm returns fp32, and its kernel also writes one low-precision copy for all its
readers. With `recompute`, the readers keep no input at all, and it is made again in the backward.

Only a thread's latest output is on offer, and only while it lives. So whether a reader takes an
offer depends on this forward alone, and a checkpoint holds at most one copy.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from normswap import reference
from normswap.runtime.call import route_spec
from normswap.runtime.modes import autocast_dtype, device_type, obstacle
from normswap.spec import PER, Add, Kernel, Operands, Per, Results, Spec
from normswap.torch_internals import (
    current_stream,
    direct_apply,
    has_foreign_hooks,
    parameters_of,
    saved_inputs,
    saved_tensor_hooks,
    version_of,
)

_ALIASES = 3
"""Of the copy, made at a time: enough for q, k and v."""
_ADDENDS = ("residual", "gate", "shift")
"""Operands with the input's shape, to add up gradients with."""


class _Offer(weakref.ref[Tensor]):
    """A weak reference to the output. `whole` is an alias of it for a residual add."""

    __slots__ = ("aliases", "copy", "kernel", "place", "remake", "version", "whole")

    copy: Tensor | None
    whole: Tensor | None
    aliases: list[Tensor]
    remake: _Remake | None
    kernel: Kernel
    place: tuple[Any, ...]
    version: int

    def withdraw(self) -> None:
        self.copy = self.whole = self.remake = None
        self.aliases = []


class _Latest(threading.local):
    offer: _Offer | None = None


_latest = _Latest()


def offer(
    spec: Spec, kernel: Kernel, operands: Operands, results: Results, recompute: bool
) -> None:
    """Puts a call's output on offer, in place of the one before."""
    y = results.y
    _latest.offer = made = _Offer(y, _Offer.withdraw)
    made.withdraw()
    made.copy, made.kernel, made.version, made.place = (
        results.copy,
        kernel,
        version_of(y),
        _place(y),
    )
    # Under checkpointing and offloading, somebody else already decides what is kept.
    if recompute and saved_tensor_hooks(True) is None:
        made.remake = _Remake(spec, kernel, operands, results)


def _place(y: Tensor) -> tuple[Any, ...]:
    """An offer holds within one checkpoint and on one stream, and while `y` is as trainable."""
    hooks = saved_tensor_hooks(True)
    return hooks and hooks[0], y.is_cuda and current_stream(y.get_device()), y.requires_grad


def _offer_of(y: object) -> _Offer | None:
    found = _latest.offer
    if found is None or (output := found()) is None:
        return None
    if found.place != _place(output) or not is_grad_enabled():
        _latest.offer = None
        return None
    return found if output is y and version_of(output) == found.version else None


def take_copy(linear: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    """A linear layer's pre-hook, which trades an output for its copy. Pickles name it."""
    if is_compiling() or len(args) != 1 or (found := _offer_of(y := args[0])) is None:
        return None
    if (
        found.copy is None
        or autocast_dtype(device_type(y)) != found.copy.dtype
        or type(parameters_of(linear).get("weight")) is not nn.Parameter
        or has_foreign_hooks(linear)
        or "forward" in linear.__dict__
        or obstacle()
    ):
        return None
    if not y.requires_grad:
        return found.copy
    if not found.aliases:
        found.whole, *found.aliases = _fan_out(y, found)
    return found.aliases.pop()


def as_addend(y: Tensor) -> Tensor:
    """`y` for a residual add. If its copy was read, all the gradients are added in one pass."""
    found = _latest.offer
    if found is None or found.whole is None or found() is not y or _offer_of(y) is None:
        return y
    whole, found.whole = found.whole, None
    return whole


class _FanOut(torch.autograd.Function):
    """From `y` to an alias of it and some of its copy, whose gradients it adds up in fp32."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, found: Any) -> tuple[Tensor, ...]:
        ctx.kernel = found.kernel
        ctx.set_materialize_grads(False)
        return y.detach(), *[found.copy.detach() for _ in range(_ALIASES)]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        present = [gradient for gradient in gradients if gradient is not None]
        if len(present) < 2:
            return present[0] if present else None, None
        spec = _sum_spec(len(present) - 1, present[0].ndim)
        return _run(
            spec, ctx.kernel, Operands(present[0], **dict(zip(_ADDENDS, present[1:], strict=False)))
        ), None


_fan_out = direct_apply(_FanOut)


@functools.cache
def _sum_spec(count: int, rank: int) -> Spec:
    return Spec((rank - 1,), torch.float32, epilogue=tuple(map(Add, _ADDENDS[:count])))


def _run(spec: Spec, kernel: Kernel, operands: Operands) -> Tensor:
    plan = route_spec(spec, kernel, operands).plan
    return (plan.run(operands) if plan else reference.run(spec, operands)).y


class _Remake:
    """Makes an output again from what its own backward keeps anyway, once for all its readers."""

    def __init__(self, spec: Spec, kernel: Kernel, operands: Operands, results: Results) -> None:
        self.spec, self.kernel = _without_total(spec), kernel
        if results.residual_out is not None:
            operands = operands._replace(x=results.residual_out)
        names = {"x", *[name for stage in self.spec.stages for name in stage.operands]}
        self.operands = {name: getattr(operands, name).detach() for name in names}
        for name in names:
            if PER[name] is Per.COLUMN:
                # A sharded parameter may be gone when the readers' backward runs.
                self.operands[name] = self.operands[name].clone()
        self.versions = list(map(version_of, self.operands.values()))
        self.address = (results.y if results.copy is None else results.copy).data_ptr()
        self.readers = self.served = 0
        self.made: Tensor | None = None

    def pack(self, saved: Tensor) -> tuple[Sequence[int], Sequence[int]]:
        self.readers += 1
        return saved.shape, saved.stride()

    def unpack(self, layout: tuple[Sequence[int], Sequence[int]]) -> Tensor:
        if (made := self.made) is None:
            if list(map(version_of, self.operands.values())) != self.versions:
                raise RuntimeError(
                    "a tensor that recompute=True needs has been modified by an inplace operation."
                )
            with torch.autocast(self.operands["x"].device.type, enabled=False):
                made = _run(self.spec, self.kernel, Operands(**self.operands))
        self.served = (self.served + 1) % self.readers
        self.made = made if self.served else None
        return made.as_strided(*layout)


@functools.lru_cache(maxsize=256)
def _without_total(spec: Spec) -> Spec:
    prologue = () if spec.residual_dtype else spec.prologue
    dtype = spec.copy_dtype or spec.out_dtype
    return dataclasses.replace(
        spec, prologue=prologue, out_dtype=dtype, residual_dtype=None, copy_dtype=None
    )


def drop_input(linear: nn.Module, args: tuple[Any, ...], output: object) -> None:
    """A linear layer's hook, which swaps the input that it saved for a way to make it again.

    Pickles name this function.
    """
    if is_compiling() or (found := _latest.offer) is None or (remake := found.remake) is None:
        return
    if type(output) is Tensor and _offer_of(found()) and not obstacle():
        for saved, handle in saved_inputs(output.grad_fn):
            if type(saved) is Tensor and saved.data_ptr() == remake.address:
                handle.register_hooks(remake.pack, remake.unpack)
