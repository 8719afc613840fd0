"""Under autocast, one low-precision copy of a norm's output for all the linear layers that read it.

The norm returns fp32 as before, and its kernel also writes the copy. A pre-hook on a linear layer
trades the one for the other. In the graph the copy descends from the fp32 output, as autocast's
own casts do. When nobody can look at that output's gradient any more, the readers' gradients
go straight to the norm's backward kernel, which adds them in fp32.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from normswap.runtime.call import autocast_state, device_type
from normswap.torch_internals import direct_apply, has_hooks, transformed

if TYPE_CHECKING:
    from normswap.swap.norms import Binding

_HOOK_KEY: Any = "normswap"
_ALIASES = 3
"""Made at a time: enough for q, k and v."""
_PATIENCE = 2
"""A norm stops writing copies when this many in a row went unread."""

_offers: dict[int, _Offer] = {}


class Readers:
    """A model's linear layers, by input width.

    A hook slows every call of its layer, so they get theirs only when a copy is first offered.
    Holding their hook tables rather than the layers keeps a copy of one norm small.
    """

    def __init__(self, model: nn.Module) -> None:
        self.unhooked: dict[int, list[Any]] = {}
        for module in model.modules():
            if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
                self.unhooked.setdefault(module.in_features, []).append(module._forward_pre_hooks)

    def hook(self, width: int) -> None:
        while self.unhooked[width]:
            self.unhooked[width].pop()[_HOOK_KEY] = take_copy


def unhook(module: nn.Module) -> None:
    module._forward_pre_hooks.pop(_HOOK_KEY, None)


def wants_copy(binding: Binding, x: Tensor) -> bool:
    return (
        binding.readers is not None
        and binding.unread_copies < _PATIENCE
        and torch.is_grad_enabled()
        and x.ndim > 0
        and not x.is_nested
        and x.shape[-1] in binding.readers.unhooked
    )


def offer(binding: Binding, y: Tensor, copy: Tensor) -> None:
    """Lets the linear layers that are called with `y` read `copy`, for as long as `y` lives."""
    assert binding.readers is not None
    binding.readers.hook(y.shape[-1])
    binding.unread_copies += 1
    _offers[id(y)] = _Offer(binding, y, copy)


def take_copy(linear: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    """The pre-hook. Pickles name this function."""
    if torch.compiler.is_compiling() or len(args) != 1:
        return None
    y, found = args[0], _offers.get(id(args[0]))
    if (
        found is None
        or y._version != found.version
        or y.requires_grad != (found.node is not None)
        or autocast_state(device_type(y)) != found.copy.dtype
        or type(linear._parameters.get("weight")) is not nn.Parameter
        or has_hooks(linear, own_pre_hooks=1)
        or transformed()
    ):
        return None
    found.binding.unread_copies = 0
    if found.node is None or not torch.is_grad_enabled():
        return found.copy
    if not found.aliases:
        found.aliases = list(_fan_out(y, found))
    return found.aliases.pop()


class _Offer:
    def __init__(self, binding: Binding, y: Tensor, copy: Tensor) -> None:
        self.binding, self.copy, self.version, self.node = binding, copy, y._version, y.grad_fn
        self.aliases: list[Tensor] = []
        key, offers = id(y), _offers
        self.output = weakref.ref(y, lambda _: offers.pop(key, None))


class _FanOut(torch.autograd.Function):
    """One alias of the copy per reader, so that autograd does not add their gradients in bf16."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, found: _Offer) -> tuple[Tensor, ...]:
        ctx.output, ctx.node = found.output, found.node
        # The table of the output's gradient hooks outlives it, and shows any that come later.
        with y.register_hook(lambda _: None) as handle:
            ctx.hooks = handle.hooks_dict_ref()
        ctx.set_materialize_grads(False)
        return tuple([found.copy.detach() for _ in range(_ALIASES)])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None]:
        present = [gradient for gradient in gradients if gradient is not None]
        if ctx.output() is None and not ctx.hooks and not torch.is_grad_enabled():
            ctx.node.copy_gradients += present
            return None, None
        return (sum(present[1:], present[0].float()) if present else None), None


_fan_out = direct_apply(_FanOut)
