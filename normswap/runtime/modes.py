"""The thread's state: autocast, modes that must see every operator, and checkpointing."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from normswap.torch_internals import (
    checkpoint_of,
    dispatch_mode_count,
    dispatch_modes,
    dual_level,
    function_mode_count,
    function_modes,
    functorch_active,
    is_harmless_mode,
    jit_tracing,
    saved_tensor_hooks,
)

TRANSFORMED = "a tracer or a torch.func transform needs the plain formula"

_objections: dict[int, dict[Hashable, str]] = {}
"""By the id of each live checkpoint that has met one."""


def device_type(x: Tensor) -> str:
    """`x.device.type`, which takes a microsecond to build."""
    return "cuda" if x.is_cuda else x.device.type


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast computes in on this kind of device, if it is on."""
    if _has_autocast(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def _has_autocast(device_type: str) -> bool:
    return device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)


def obstacle() -> str:
    """Why no raw kernel may run on this thread now, or ""."""
    if functorch_active() or jit_tracing() or dual_level() >= 0:
        return TRANSFORMED
    reason = ""
    if dispatch_mode_count() or function_mode_count():
        unknown = [m for m in (*dispatch_modes(), *function_modes()) if not is_harmless_mode(m)]
        reason = f"the mode {type(unknown[0]).__name__} must see each operator" if unknown else ""
    if is_inference_mode_enabled() and is_grad_enabled():
        reason = "gradients are enabled inside inference mode"
    return as_at_first("modes", reason) if reason or _objections else ""


def as_at_first(question: Hashable, objection: str) -> str:
    """`objection`, but in a checkpoint's recomputation, the one that its first run met.

    Both runs must save the same tensors, also if a hook or a mode has come or gone in between.
    """
    if not (objection or _objections) or (hooks := saved_tensor_hooks(True)) is None:
        return objection
    if (checkpoint := checkpoint_of(hooks[0])) is None:
        return objection
    frame = checkpoint.frame
    if checkpoint.is_recomputing:
        return _objections.get(id(frame), {}).get(question, "")
    if objection:
        if id(frame) not in _objections:
            weakref.finalize(frame, _objections.pop, id(frame))
        _objections.setdefault(id(frame), {})[question] = objection
    return objection
