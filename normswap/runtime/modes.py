"""The thread's state: autocast, modes that must see every operator, and checkpointing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from normswap.reasons import Outcome, Reason
from normswap.torch_internals import (
    VITAL,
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
    sees_checkpoints,
)

_LOG = "_normswap_decisions"
"""On a checkpoint's frame, what its first run decided. On a pack hook, the run that it serves."""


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
    """Why no raw kernel may run on this thread now. A checkpoint's two runs get the same answer."""
    return same_on_recompute("modes", blocking_mode_now())


def blocking_mode_now() -> Outcome:
    if VITAL:
        return Reason.INTERNALS(VITAL[0])
    if functorch_active() or jit_tracing() or dual_level() >= 0:
        return Reason.TRANSFORMED
    if is_inference_mode_enabled() and is_grad_enabled():
        return Reason.GRAD_IN_INFERENCE
    if dispatch_mode_count() or function_mode_count():
        unknown = [m for m in (*dispatch_modes(), *function_modes()) if not is_harmless_mode(m)]
        return Reason.MODE(type(unknown[0]).__name__) if unknown else None
    return None


def is_in_checkpoint() -> bool:
    """In either run of a non-reentrant one."""
    hooks = saved_tensor_hooks(True)
    return hooks is not None and (hasattr(hooks[0], _LOG) or checkpoint_of(hooks[0]) is not None)


def keeps_saved_tensors() -> bool:
    """False without gradients, and in a checkpoint's forward, which discards what is saved."""
    if not is_grad_enabled():
        return False
    if (hooks := saved_tensor_hooks(True)) is None:
        return True
    if run := getattr(hooks[0], _LOG, None):
        return run[1]
    checkpoint = checkpoint_of(hooks[0])
    return not checkpoint or checkpoint.is_recomputing


def same_on_recompute(decision: Hashable, reason: Outcome) -> Outcome:
    """`reason`, but in a checkpoint's recomputation, what its first run had at this point.

    Both runs must save the same tensors, even if a hook or a mode was added or removed in between.
    """
    if (hooks := saved_tensor_hooks(True)) is None:
        return reason
    if (run := getattr(hooks[0], _LOG, None)) is None:
        if not sees_checkpoints():
            return Reason.INTERNALS("checkpoint's frame")
        if (checkpoint := checkpoint_of(hooks[0])) is None or checkpoint.frame is None:
            return reason
        log = vars(checkpoint.frame).setdefault(_LOG, defaultdict(list))
        if checkpoint.is_recomputing:
            log = defaultdict(list, {key: outcomes[::-1] for key, outcomes in log.items()})
        setattr(hooks[0], _LOG, run := (log, checkpoint.is_recomputing))
    outcomes, is_recomputing = run[0][decision], run[1]
    if is_recomputing:
        return outcomes.pop() if outcomes else reason
    outcomes.append(reason)
    return reason
