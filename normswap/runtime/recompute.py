"""`recompute=True`: a linear layer does not save its input, which the backward recomputes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.multiprocessing.reductions import StorageWeakRef

from normswap import reference
from normswap.layout import TensorMetas
from normswap.runtime import latest
from normswap.runtime.autograd import Plan
from normswap.runtime.call import Caller, Route
from normswap.runtime.modes import blocking_mode_now
from normswap.spec import PER, Kernel, Operands, Per, Results, Spec
from normswap.torch_internals import saved_inputs, version_of


class Recomputation:
    """Recomputes an output once for all its consumers, from what its own backward saved."""

    def __init__(
        self, plan: Plan, operands: Operands, results: Results, on_use: Callable[[], None]
    ) -> None:
        self.forward, self.on_use = _forward_of(plan.spec, plan.kernel), on_use
        node: Any = results.y.grad_fn
        saved = dict(zip(plan.saved, node.saved_tensors, strict=True))
        saved["x"] = saved.get("residual_out", saved.get("x"))
        self.operands: dict[str, Tensor] = {}
        for name in {"x", *[name for stage in self.forward.spec.stages for name in stage.operands]}:
            # A sharded parameter may be gone when the consumers' backward runs.
            is_kept = name in saved and PER[name] is not Per.COLUMN
            tensor = saved[name].detach() if is_kept else getattr(operands, name).detach().clone()
            self.operands[name] = tensor
        self.versions = list(map(version_of, self.operands.values()))
        self.storage = StorageWeakRef(results.y.untyped_storage())
        self.consumers = self.served = 0
        self.output: Tensor | None = None

    def replaces(self, saved: Tensor) -> bool:
        return StorageWeakRef(saved.untyped_storage()) == self.storage

    def drop(
        self, x: Tensor, saved: Tensor, handle: Any, then: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """Makes a node forget `saved`, which is `then(x)` or else a cast of `x`, in some shape."""
        self.consumers += 1
        self.on_use()
        layout, shape, dtype = (x.shape, x.stride(), x.storage_offset()), saved.shape, saved.dtype

        def unpack(_: None) -> Tensor:
            again = self._output().as_strided(*layout)
            return (then(again) if then else again).to(dtype).reshape(shape)

        handle.register_hooks(lambda _: None, unpack)

    def _output(self) -> Tensor:
        if (output := self.output) is None:
            if list(map(version_of, self.operands.values())) != self.versions:
                raise RuntimeError(
                    "a tensor that recompute=True needs has been modified by an inplace operation."
                )
            with torch.autocast(self.operands["x"].device.type, enabled=False):
                output = self.forward.run(Operands(**self.operands))
        self.served = (self.served + 1) % self.consumers
        self.output = output if self.served else None
        return output


class _Forward(Caller):
    """Computes a spec's output alone, from the residual sum if the spec has one."""

    def __init__(self, spec: Spec, kernel: Kernel) -> None:
        super().__init__(kernel)
        prologue = () if spec.residual_dtype else spec.prologue
        self.spec = dataclasses.replace(spec, prologue=prologue, residual_dtype=None)

    def plan(self, subject: None, operands: Sequence[TensorMetas]) -> Route:
        return Route(self.build(self.spec, operands[0]))

    def run(self, operands: Operands) -> Tensor:
        plan = self.route(None, operands).plan
        return (plan.run(operands) if plan else reference.run(self.spec, operands)).y


_forward_of = functools.lru_cache(maxsize=256)(_Forward)


def drop_input(args: tuple[object, ...], result: object) -> None:
    """After a linear layer's call, swaps the input that it saved for a hook that recomputes it."""
    if is_compiling() or type(result) is not Tensor or not (output := latest.unchanged()):
        return
    # Past a detached input, the backward would not go on to the call whose tensors we need.
    if not (args and type(x := args[0]) is Tensor and x.grad_fn) or blocking_mode_now():
        return
    if (recomputation := output.recomputation) and recomputation.replaces(x):
        for saved, handle in saved_inputs(result.grad_fn):
            is_input = type(saved) is Tensor and (
                recomputation.replaces(saved) or _is_cast(saved, x)
            )
            if is_input and saved.numel() == x.numel():
                recomputation.drop(x, saved, handle)


def _is_cast(saved: Tensor, x: Tensor) -> bool:
    """Whether autograd made `saved` from `x` by autocast's conversion, and maybe a view."""
    node: Any = saved.grad_fn
    if node and node.name() == "ViewBackward0":
        node = node.next_functions[0][0]
    is_conversion = node and node.name() == "ToCopyBackward0"
    return bool(is_conversion and node.next_functions[0] == (x.grad_fn, x.output_nr))
