"""Why something runs its original code. Only the report turns these into text."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """Each value is the report's text. Call a member to fill in its details."""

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
    GRAD_IN_INFERENCE = "gradients are enabled inside inference mode"

    # The tensors of one call.
    NOT_PLAIN = "a tensor is not a plain dense one"
    NO_DATA = "a tensor holds no data"
    INFERENCE_TENSOR = "a tensor was made in inference mode, and cannot be saved"
    NOT_FLOAT = "its operands are not floating-point tensors on one device"
    DTYPE = "a tensor is {}, which its kernels do not take"
    SHAPES = "an operand of shape {} does not match one of {}"
    ORDERS = "its operands lie in memory in different orders"
    BROADCAST = "its first operand is broadcast"
    BROADCAST_AXES = "an operand is broadcast, and the norm is not over the last axis"
    CONVERSION = "it converts {} to {}"
    SUM_NARROWED = "the sum is cast down for the norm, and is used as it was afterwards"
    GROUP_NORM = "a GroupNorm takes only an activation along"
    NOT_ROTATION_CALL = "it does not take tensors and then two tables"
    TRAINED_TABLES = "its cos and sin need a gradient"
    ROTATION_ELSEWHERE = "it is written inline, or in a helper that no site can take"
    NOT_HEADS = "the norm's rows are not made of the rotation's heads"

    # What a callee turned out to be. The details of the first come from `recognize/`.
    UNRECOGNIZED = "{}"
    UNSTABLE = "what its forward reads changes from call to call"
    OTHER_ARGUMENTS = "this call passes something other than an input and a gate"
    HOOKED = "it has hooks or a `forward` of its own, which must see the call"
    NOT_SWAPPED = "its norm is not swapped"
    WRAPPED_NORM = "the norm is called through a wrapper"

    # The source around a site.
    CROSSES = "`{}` runs before the steps could be joined, and may have side effects"
    NOT_REACHED = "its input did not come from the step that it would be joined with"
    READ_TWICE = "other code reads the value between its steps"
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
    REPLACED = "its `{}` has been replaced since it was patched"
    OWN_FORWARD = "the instance has a `forward` of its own, from {}; remove it to use normswap here"
    SUPER = "its `{}` calls `super` on its instance's class, which a subclass breaks"
    NO_SUBCLASS = "its class cannot be subclassed ({})"
    INLINE = "it normalises inline, between layers of its own"
    EXCLUDED = "excluded by {}"
    NOT_PATCHED = "it has not been patched"
    OTHER_LIBRARY = "{} computes it"

    # Experts.
    EXPERTS_BACKEND = "their back end is `{}`, and only transformers' own `grouped_mm` is fused"
    EXPERTS_PICKED = "transformers picked `{}` for this call"
    EXPERT_PARALLEL = "they are split over several ranks"
    EXPERTS_ARGUMENTS = "the call passes something other than tokens, their experts and weights"
    EXPERTS_NOT_SWAPPED = "a module that it wraps is excluded, or was not patched"
    WRAPPED_HOOKED = "a module that it wraps has hooks or a `forward` of its own"
    ADAPTER_ELSEWHERE = "`{}` has an adapter, and is not the weight of one of the two matmuls"
    ADAPTED_WEIGHT_READ = "its own code reads `{}`, which has an adapter"

    # LoRA.
    OTHER_LORA_LAYER = "it runs the forward of {}, and only PEFT's linear layers are fused"
    LORA_NOT_PATCHED = "it was added after `patch`, or `fuse` is off"
    LORA_ARGUMENTS = "the call passes more than its input, as a batch of mixed adapters does"
    ADAPTERS = "{} of its adapters are active, not one"
    ADAPTERS_DISABLED = "its adapters are disabled"
    ADAPTERS_MERGED = "its adapters are merged"
    LORA_VARIANT = "the adapter is a variant of LoRA, {}"
    LORA_DROPOUT = "its dropout is not a plain one, works in place or drops everything"
    ADAPTER_NOT_LINEAR = "the adapter is not two plain linear layers and a number"
    ADAPTER_BIAS = "the adapter has a bias of its own"
    ADAPTER_HOOKED = "a part of the adapter has hooks or a `forward` of its own"
    ADAPTER_NOT_PLAIN = "the adapter's weights are not plain tensors on the input's device"
    ADAPTER_DTYPES = "the adapter's weights and its input differ in dtype"

    # Recompute.
    NOT_SAVED = "no linear layer saved this output itself, so there was nothing to drop"
    SAVED_TENSOR_HOOKS = "checkpointing or offloading already decides what is kept"
    NO_BACKWARD = "the call has no backward, whose tensors could make the output again"

    # Replay.
    PROVING = "a block runs as usual in its first two passes, and for one after a change"
    NO_BLOCKS = "the model has no layer that uses transformers' gradient checkpointing"
    NOT_CHECKPOINTED = "it is not checkpointed; turn gradient checkpointing on"
    OTHER_CHECKPOINT = "its checkpoint offloads, is selective, or is not PyTorch's plain one"
    NESTED = "it runs inside another checkpoint, a backward or saved-tensor hooks"
    ALREADY_CAPTURING = "another CUDA graph is being captured"
    PROFILED = "a Python profiler is running, so the block cannot be observed"
    BLOCK_HOOKED = "{} has a hook or is compiled, and a replay would skip that"
    OUTPUT_WANTED = "the model was asked for its `{}`, which hooks in the block collect"
    TENSOR_KIND = "it has a {} that is quantised, sharded or otherwise not a plain dense tensor"
    OTHER_DEVICE = "it uses a tensor on {}"
    MISALIGNED = "one of its tensors does not start at a multiple of 16 bytes"
    OBJECT_PASSED = "it takes or returns a {}, which is neither a tensor nor a constant"
    TOO_MUCH_STATE = "it can reach too many Python objects to check on each call"
    CHANGES_STATE = "it changes an attribute or a global"
    CHANGES_ARGUMENT = "it changes a list or a dictionary that it is given"
    CALLS = "it calls `{}`, which a replay would skip"
    HOST_GENERATOR = "it uses a random generator other than the GPU's default one"
    RANDOM_BACKWARD = "its backward draws random numbers"
    WAITS = "it waits for the GPU's data, in {}"
    WRITES_TENSOR = "it writes to an argument, a weight or a buffer"
    KEEPS_TENSOR = "it keeps a tensor that it has computed"
    OUTSIDE_TENSOR = "it reads a tensor that is neither an argument nor one of its own"
    RETURNS_ALIAS = "it returns an argument, or two views of one tensor"
    SHARED_CAST = "autocast casts a weight once for several uses, whose gradients it adds in half"
    NO_SIBLING = "no other block that can be replayed has the same layers and sees the same globals"
    DIFFERS = "no other block agrees with it on {}, which it reads"
    OTHER_CALLS = "no other block is called with like arguments and weights"
    NO_GAIN = "a replay is no faster on a batch of this size, as when the GPU is busy already"
    CAPTURE_FAILED = "capturing it failed with {}: {}"
    REPLAY_DIFFERS = "a trial replay did not give what the block's own code gives"
    EAGER_BACKWARD = "only its forward was replayed: in the backward, {}"

    def __call__(self, *details: object) -> Detailed:
        return Detailed(self, tuple(map(str, details)))

    def __str__(self) -> str:
        return self.value


class Detailed(NamedTuple):
    reason: Reason
    details: tuple[str, ...]

    def __str__(self) -> str:
        return self.reason.value.format(*self.details)


Fallback = Reason | Detailed
Outcome = Fallback | None
"""How a call went: `None` if our code took it."""


class Unsupported(Exception):
    """Raised where a fallback is found deep inside planning."""

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(str(fallback))
        self.fallback = fallback
