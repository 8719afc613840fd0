"""The choice between Triton and PyTorch, and the reason for it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import torch

from normswap import machine
from normswap.launch.memory import bandwidth
from normswap.spec import Kernel

if TYPE_CHECKING:
    from normswap.launch.compile import DeviceProperties

T = TypeVar("T")

TOO_SMALL = "PyTorch's own kernel is faster on an input this small"
NOT_PLAIN = "a tensor is not a plain dense one"
COMPILED = "torch.compile traces the plain formula and fuses it with its neighbours"

GROUP_WIDTH = 2**11
"""The width that gives a GroupNorm its `smallest_input`, whatever the image's size."""


@functools.cache
def smallest_input(width: int) -> int:
    """Below this many elements a training step waits on the host, where ATen is cheapest.

    The GPU's time for the layers around a norm grows with the elements times the width. On the
    narrowest rows the norm itself saves more than it costs. `benchmarks.crossover` checks this
    on an H100; a slower card keeps the host waiting on less.
    """
    return int(min(max(2**33 // width, 2**22), 3 * 2**22) * bandwidth(0) / 3.4e12)


def is_small(x: torch.Tensor, width: int) -> bool:
    """Whether `auto` should leave this input to PyTorch, if that needs only one operator."""
    return x.is_cuda and x.numel() < smallest_input(width)


def why_not_triton(kernel: Kernel, device: torch.device) -> str:
    """Why PyTorch runs on this device, or "" if Triton does."""
    if kernel is Kernel.PYTORCH:
        return 'kernel="pytorch" was asked for'
    if device.type == "meta" or (kernel is Kernel.AUTO and device.type != "cuda"):
        return f"the input is on {device.type}, not on a CUDA device"
    interpreted = _load_triton()
    if isinstance(interpreted, str):
        return give_up(kernel, interpreted)
    if kernel is Kernel.AUTO and interpreted:
        return "TRITON_INTERPRET is set, and the interpreter is slow"
    if device.type != "cuda" and not interpreted:
        raise RuntimeError(
            f'kernel="triton" needs a CUDA tensor, got {device.type}; use kernel="auto" to fall '
            "back, or set TRITON_INTERPRET=1 to run Triton's interpreter."
        )
    return ""


def give_up(kernel: Kernel, reason: str) -> str:
    """Triton was wanted and cannot run: an error if it was demanded, else one warning."""
    if kernel is Kernel.TRITON:
        raise RuntimeError(f'kernel="triton" cannot run: {reason}; use kernel="auto" to fall back.')
    warn_once(f"normswap runs plain PyTorch: {reason}.")
    return reason


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def _load_triton() -> bool | str:
    """Whether kernels are interpreted, or why Triton cannot be used at all."""
    try:
        import normswap.launch.plan  # noqa: F401
        from normswap.kernels.jit import INTERPRETED
    except (ImportError, AttributeError) as error:
        return f"Triton 3.6 or newer could not be imported ({error})"
    return bool(INTERPRETED)


def build(kernel: Kernel, device: torch.device, make: Callable[[DeviceProperties], T]) -> T | str:
    """`make(card)`, or why it failed. Triton needs a C compiler and a card that it supports."""
    from normswap.launch.compile import device_properties

    if machine.compiler_failure:
        return give_up(kernel, machine.compiler_failure)
    try:
        return make(device_properties(device))
    except NotImplementedError as error:
        return give_up(kernel, str(error))
    except Exception as error:
        return give_up(kernel, machine.explain_build_error(error))
