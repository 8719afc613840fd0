"""The thread's state: autocast, modes that must see every operator, and checkpointing."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from normswap.reasons import Fallback, Outcome, Reason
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

_first_runs: dict[int, dict[Hashable, Fallback]] = {}
"""The fallbacks that each live checkpoint took in its first run, by the id of its frame."""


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


def blocking_mode() -> Outcome:
    """Why no raw kernel may run on this thread now."""
    if functorch_active() or jit_tracing() or dual_level() >= 0:
        return Reason.TRANSFORMED
    reason: Outcome = None
    if dispatch_mode_count() or function_mode_count():
        unknown = [m for m in (*dispatch_modes(), *function_modes()) if not is_harmless_mode(m)]
        reason = Reason.MODE(type(unknown[0]).__name__) if unknown else None
    if is_inference_mode_enabled() and is_grad_enabled():
        reason = Reason.GRAD_IN_INFERENCE
    return as_at_first("modes", reason) if reason or _first_runs else None


def as_at_first(decision: Hashable, reason: Outcome) -> Outcome:
    """`reason`, but in a checkpoint's recomputation, what its first run had for this `decision`.

    Both runs must save the same tensors, also if a hook or a mode has come or gone in between.
    """
    if not (reason or _first_runs) or (hooks := saved_tensor_hooks(True)) is None:
        return reason
    if (checkpoint := checkpoint_of(hooks[0])) is None:
        return reason
    frame = checkpoint.frame
    if checkpoint.is_recomputing:
        return _first_runs.get(id(frame), {}).get(decision)
    if reason:
        if id(frame) not in _first_runs:
            weakref.finalize(frame, _first_runs.pop, id(frame))
        _first_runs.setdefault(id(frame), {})[decision] = reason
    return reason
