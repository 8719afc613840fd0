"""Why something runs its original code. Only the report turns these into text."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Reasons(enum.Enum):
    """The base of `Reason`, and of each feature's own reasons.

    Each value is the report's text. Call a member to fill in its details.
    """

    def __call__(self, *details: object) -> Detailed:
        return Detailed(self, tuple(map(str, details)))

    def __str__(self) -> str:
        return self.value


class Reason(Reasons):
    NOT_RUN = "not run yet"

    # The device, the back end and the thread's modes.
    PYTORCH_ASKED = 'kernel="pytorch" was asked for'
    NOT_CUDA = "the input is on {}, not on a CUDA device"
    NO_TRITON = "Triton 3.6 or newer could not be imported ({})"
    INTERPRETER = "TRITON_INTERPRET is set, and the interpreter is slow"
    CANNOT_BUILD = "{}"
    TOO_SMALL = "PyTorch's own kernel is faster on an input this small"
    COMPILED = "torch.compile traces the plain formula and fuses it with its neighbours"
    TRANSFORMED = "a tracer or a torch.func transform needs the plain formula"
    MODE = "the mode {} must see each operator"
    INTERNALS = "this PyTorch lacks `{}`, without which modes or checkpoints cannot be seen"
    GRAD_IN_INFERENCE = "gradients are enabled inside inference mode"

    # The tensors of one call.
    NOT_PLAIN = "a tensor is a subclass, or is not a plain dense one"
    NO_DATA = "a tensor holds no data"
    INFERENCE_TENSOR = "a tensor was made in inference mode, and cannot be saved"
    NOT_FLOAT = "its operands are not floating-point tensors on one device"
    DTYPE = "a tensor is {}, which its kernels do not take"
    SHAPES = "an operand of shape {} does not match one of {}"
    ORDERS = "its operands have different memory layouts"
    BROADCAST = "its first operand is broadcast"
    BROADCAST_AXES = "an operand is broadcast, and the norm is not over the last axis"
    CONVERSION = "it converts {} to {}"
    SUM_NARROWED = "the sum is downcast for the norm, and is used at full precision afterwards"
    GROUP_NORM = "only an activation can be fused with a GroupNorm"
    NOT_ROTATION_CALL = "its arguments are not the tensors to rotate, followed by cos and sin"
    TRAINED_TABLES = "its cos and sin need a gradient"
    ROTATION_ELSEWHERE = "it is written inline, or in a helper that cannot be rewritten"
    NOT_HEADS = "the normalised axes do not consist of whole attention heads"

    # What a callee turned out to be. The details of the first come from `recognize/`.
    UNRECOGNIZED = "{}"
    UNSTABLE = "what its forward reads changes from call to call"
    OTHER_ARGUMENTS = "this call passes something other than an input and a gate"
    HOOKED = "it has hooks or a `forward` of its own, which must see the call"
    PARAMETRIZED = "the norm has a parametrisation, which runs each time its weight is read"
    NOT_SWAPPED = "its norm is not swapped"
    WRAPPED_NORM = "the norm is called through a wrapper"

    # The source around a site.
    CROSSES = "`{}` runs between the operations to be fused, and may have side effects"
    NOT_REACHED = "its input did not come from the operation that it would be fused with"
    READ_TWICE = "other code reads the intermediate value"
    IN_LOOP = "it is in a loop, whose shapes would each need a plan of their own"
    IN_HANDLER = "it spans statements inside `try` or `with`, which may catch an exception"
    ADD_IN_PLACE = "the add is in place"
    ADD_ELSEWHERE = "the add is in another method"
    ADD_VIEWED = "a view stands between the add and the norm"
    ADD_DISTANT = "other computation stands between the add and the norm"
    ADD_NOT_TAKEN = "the add is in a branch that this module does not take"
    SUM_ESCAPES = "the block stores, returns or passes on the sum"
    SUM_CHANGED = "the block changes the sum in place"
    SUM_CAPTURED = "an inner function can see the sum"

    # A whole method, class or module.
    UNSUPPORTED_SYNTAX = "the forward uses `{}`"
    NOT_PYTHON = "its forward is not a Python function"
    NO_SOURCE = "the source of its forward is not available"
    OTHER_SOURCE = "its source file differs from the code that is running"
    PYTEST_SOURCE = "pytest has rewritten the assertions in its forward"
    DECORATOR = "its forward has a decorator that cannot be rebuilt"
    INHERITED = "it is in a method that is reached through `super`"
    REPLACED = "`{}` has been replaced by other code"
    OWN_FORWARD = "the instance has a `forward` of its own, from {}; remove it to use normswap here"
    SUPER = "its `{}` calls `super` on its instance's class, which a subclass breaks"
    NO_SUBCLASS = "its class cannot be subclassed ({})"
    INLINE = "it normalises inline, between layers of its own"
    EXCLUDED = "excluded by {}"
    NOT_PATCHED = "it has not been patched"
    NOT_FUSED = "it was added after `patch`, or `fuse` is off"
    OTHER_LIBRARY = "{} computes it"

    # PEFT's adapters, on any kind of layer.
    ADAPTERS = "{} of its adapters are active, not one"
    ADAPTERS_DISABLED = "its adapters are disabled"
    ADAPTERS_MERGED = "its adapters are merged"
    ADAPTER_NOT_LINEAR = "the adapter is not two plain linear layers and a number"
    ADAPTER_NOT_PLAIN = "the adapter's weights are not plain tensors on the input's device"

    # Large work that has no kernel of ours.
    NO_KERNEL = "normswap has no kernel for it"
    RECURRENCE = "normswap has no kernel for a delta rule or a state-space scan"
    EAGER_ATTENTION = "it builds the whole matrix of scores, which SDPA and flash attention do not"
    OTHER_EXPERTS = "they do not use transformers' experts interface"

    # Recompute.
    NOT_SAVED = "no linear layer saved this output itself, so there was nothing to drop"
    SAVED_TENSOR_HOOKS = "checkpointing or offloading already decides what is kept"
    NO_BACKWARD = "the call has no backward, whose saved tensors could recompute the output"


class Detailed(NamedTuple):
    reason: Reasons
    details: tuple[str, ...]

    def __str__(self) -> str:
        return self.reason.value.format(*self.details)


Fallback = Reasons | Detailed
Outcome = Fallback | None
"""How a call went: `None` if our code took it."""


class Unsupported(Exception):
    """Raised where a fallback is found deep inside planning."""

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(str(fallback))
        self.fallback = fallback


def commonest(reasons: Iterable[object], units: str) -> str:
    """The three most frequent, each with its count, for a warning."""
    counts = Counter(map(str, reasons)).most_common(3)
    return "; ".join(f"{reason} ({count} {units})" for reason, count in counts)
