"""The choice between Triton and PyTorch, and the reason for it."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from normswap.layout import View
from normswap.spec import Kernel, NormSpec

if TYPE_CHECKING:
    from normswap.launch.compile import Card
    from normswap.launch.plan import ForwardPlan

T = TypeVar("T")

TOO_SMALL = "PyTorch's own kernel is faster on an input this small"
NOT_PLAIN = "the input is not a plain dense tensor"
TRANSFORMED = "a tracer or a torch.func transform needs the plain formula"
COMPILED = "torch.compile traces the plain formula and fuses it with its neighbours"


class Route(NamedTuple):
    """How one kind of call runs: by `plan`, or in PyTorch because of `reason`."""

    spec: NormSpec | None
    plan: ForwardPlan | None
    reason: str


@functools.cache
def smallest_input(width: int, device: torch.device) -> int:
    """Below this many elements a training step waits on the host, where ATen is cheapest.

    The GPU's time for the layers around a norm grows with the elements times the width. On the
    narrowest rows the norm itself saves more than it costs. `benchmarks.crossover` checks this
    on an H100; a slower card keeps the host waiting on less.
    """
    card = torch.cuda.get_device_properties(device)
    # Kilohertz, two transfers a cycle, and a width in bits.
    bytes_per_second = 250 * card.memory_clock_rate * card.memory_bus_width
    return int(min(max(2**33 // width, 2**22), 3 * 2**22) * bytes_per_second / 3.4e12)


def is_small(kernel: Kernel, spec: NormSpec, x: View) -> bool:
    """Whether `auto` should spend as little host time as it can on this input."""
    if kernel is not Kernel.AUTO:
        return False
    return math.prod(x.shape) < smallest_input(spec.width(x.shape), x.device)


def why_not_triton(kernel: Kernel, device: torch.device) -> str:
    """Why PyTorch runs on this device, or "" if Triton does."""
    if kernel is Kernel.PYTORCH:
        return 'kernel="pytorch" was asked for'
    if device.type == "meta" or (kernel is Kernel.AUTO and device.type != "cuda"):
        return f"the input is on {device.type}, not on a CUDA device"
    interpreted, failure = _load_triton()
    if failure:
        return give_up(kernel, failure)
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
def _load_triton() -> tuple[bool, str]:
    """Whether kernels are interpreted, and why Triton cannot be used at all."""
    try:
        from normswap.launch.compile import INTERPRETED
    except (ImportError, AttributeError) as error:
        return False, f"Triton 3.6 or newer could not be imported ({error})"
    return bool(INTERPRETED), ""


def build(kernel: Kernel, device: torch.device, make: Callable[[Card], T]) -> tuple[T | None, str]:
    """`make(card)`, or why it failed. Triton needs a C compiler and a card that it supports."""
    from normswap.launch.compile import card_of

    try:
        return make(card_of(device)), ""
    except NotImplementedError as error:
        return None, give_up(kernel, str(error))
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[-1].rstrip(".")
        return None, give_up(kernel, f"Triton could not build its kernel ({cause})")


def lacks_data(views: Sequence[Any]) -> bool:
    """Whether a tensor is empty or has no memory, as when a sharded weight was freed."""
    return any(view and (View(*view).misalignment < 0 or 0 in view[0]) for view in views)


def choose(spec: NormSpec, views: Sequence[Any], kernel: Kernel, is_one_op: bool = False) -> Route:
    """Plans a call on `Operands` like `views`. `is_one_op`: PyTorch needs one operator for it."""
    x = View(*views[0])
    reason = why_not_triton(kernel, x.device)
    if not reason and lacks_data(views):
        reason = "a tensor holds no data"
    if not reason and is_one_op and is_small(kernel, spec, x):
        reason = TOO_SMALL
    if reason:
        return Route(spec, None, reason)

    from normswap.launch.plan import ForwardPlan

    seed = View((), (), torch.int64, x.device) if spec.dropout else None
    plan, reason = build(
        kernel, x.device, lambda c: ForwardPlan(spec, [*views, seed], c).bind(kernel)
    )
    return Route(spec, plan, reason)
