"""The choice between Triton and PyTorch, and the reason for it."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch

from normswap import machine
from normswap.launch.memory import bandwidth
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.spec import Kernel, Spec

if TYPE_CHECKING:
    from normswap.launch.compile import DeviceProperties

T = TypeVar("T")

PLANNING = threading.RLock()
"""Held while code is recognised or compiled. Formulas are shared between threads, and Triton's
compiler saves and restores the process's warning filters, which two threads would mix up."""

GROUP_WIDTH = 2**11 + 1
"""The width that gives a GroupNorm its `smallest_input`, whatever the image's size."""


@functools.cache
def smallest_input(width: int) -> int:
    """Below this many elements a training step is CPU-bound, and ATen has the least overhead.

    The GPU's time for the layers around a norm grows with the elements times the width. On the
    narrowest rows the norm itself saves more than it costs. `benchmarks.crossover` checks this
    on an H100; a slower GPU becomes the bottleneck at a smaller size.
    """
    return int(min(max(2**33 // width, 2**22), 3 * 2**22) * bandwidth(0) / 3.4e12)


def width_of(spec: Spec, shape: Sequence[int]) -> int:
    """The width that `is_small` takes for this norm."""
    return GROUP_WIDTH if spec.per_channel else spec.width(shape)


def is_small(x: torch.Tensor, width: int) -> bool:
    """Whether `auto` should leave this input to PyTorch, if that needs only one operator."""
    # At a batch of one image, a network is CPU-bound even at its largest norms.
    is_one_image = width == GROUP_WIDTH and x.shape[:1] == (1,)
    return x.is_cuda and x.numel() < smallest_input(width) * (5 if is_one_image else 1)


def why_not_triton(kernel: Kernel, device: torch.device) -> Outcome:
    """Why PyTorch runs on this device, if it does."""
    if kernel is Kernel.PYTORCH:
        return Reason.PYTORCH_ASKED
    if device.type == "meta" or (kernel is Kernel.AUTO and device.type != "cuda"):
        return Reason.NOT_CUDA(device.type)
    interpreted = _load_triton()
    if not isinstance(interpreted, bool):
        return give_up(kernel, interpreted)
    if kernel is Kernel.AUTO and interpreted:
        return Reason.INTERPRETER
    if device.type != "cuda" and not interpreted:
        raise RuntimeError(
            f'kernel="triton" needs a CUDA tensor, got {device.type}; use kernel="auto" to fall '
            "back, or set TRITON_INTERPRET=1 to run Triton's interpreter."
        )
    return None


def give_up(kernel: Kernel, reason: Fallback) -> Fallback:
    """Triton cannot run: an error under `kernel="triton"`, and otherwise one warning."""
    if kernel is Kernel.TRITON:
        raise RuntimeError(f'kernel="triton" cannot run: {reason}; use kernel="auto" to fall back.')
    warn_once(f"normswap runs plain PyTorch: {reason}.")
    return reason


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _load_triton() -> bool | Fallback:
    """Whether kernels are interpreted, or why Triton cannot be used at all."""
    try:
        import normswap.launch.plan  # noqa: F401
        from normswap.kernels.jit import INTERPRETED
    except (ImportError, AttributeError) as error:
        return Reason.NO_TRITON(error)
    return bool(INTERPRETED)


def build(kernel: Kernel, device: torch.device, make: Callable[[DeviceProperties], T]) -> T:
    """`make(card)`, or `Unsupported`. Triton needs a C compiler and a card that it supports."""
    from normswap.launch.compile import device_properties

    if machine.compiler_failure:
        raise Unsupported(give_up(kernel, Reason.CANNOT_BUILD(machine.compiler_failure)))
    try:
        with PLANNING:
            return make(device_properties(device))
    except Exception as error:
        reason = Reason.CANNOT_BUILD(machine.explain_build_error(error))
        raise Unsupported(give_up(kernel, reason)) from None
