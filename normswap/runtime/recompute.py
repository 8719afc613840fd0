"""`recompute=True`: a linear layer keeps no input, which is made again in the backward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.multiprocessing.reductions import StorageWeakRef

from normswap.runtime import latest
from normswap.runtime.autograd import Plan
from normswap.runtime.call import run_spec
from normswap.runtime.modes import blocking_mode_now
from normswap.spec import PER, Operands, Per, Results, Spec
from normswap.torch_internals import saved_inputs, version_of

Layout = tuple[Sequence[int], Sequence[int], int]


class Recomputation:
    """Makes an output again, once for all its consumers, from what its own backward keeps."""

    def __init__(
        self, plan: Plan, operands: Operands, results: Results, on_use: Callable[[], None]
    ) -> None:
        self.spec, self.kernel, self.on_use = _output_alone(plan.spec), plan.kernel, on_use
        node: Any = results.y.grad_fn
        saved = dict(zip(plan.saved, node.saved_tensors, strict=True))
        saved["x"] = saved.get("residual_out", saved.get("x"))
        self.operands: dict[str, Tensor] = {}
        for name in {"x", *[name for stage in self.spec.stages for name in stage.operands]}:
            # A sharded parameter may be gone when the consumers' backward runs.
            is_kept = name in saved and PER[name] is not Per.COLUMN
            tensor = saved[name].detach() if is_kept else getattr(operands, name).detach().clone()
            self.operands[name] = tensor
        self.versions = list(map(version_of, self.operands.values()))
        output = results.y if results.copy is None else results.copy
        self.storage = StorageWeakRef(output.untyped_storage())
        self.consumers = self.served = 0
        self.output: Tensor | None = None

    def replaces(self, saved: Tensor) -> bool:
        return StorageWeakRef(saved.untyped_storage()) == self.storage

    def pack(self, saved: Tensor) -> Layout:
        self.consumers += 1
        self.on_use()
        return saved.shape, saved.stride(), int(saved.storage_offset())

    def unpack(self, layout: Layout) -> Tensor:
        if (output := self.output) is None:
            if list(map(version_of, self.operands.values())) != self.versions:
                raise RuntimeError(
                    "a tensor that recompute=True needs has been modified by an inplace operation."
                )
            with torch.autocast(self.operands["x"].device.type, enabled=False):
                output = run_spec(self.spec, self.kernel, Operands(**self.operands))
        self.served = (self.served + 1) % self.consumers
        self.output = output if self.served else None
        return output.as_strided(*layout)


@functools.lru_cache(maxsize=256)
def _output_alone(spec: Spec) -> Spec:
    prologue = () if spec.residual_dtype else spec.prologue
    dtype = spec.copy_dtype or spec.out_dtype
    return dataclasses.replace(
        spec, prologue=prologue, out_dtype=dtype, residual_dtype=None, copy_dtype=None
    )


def drop_input(linear: nn.Module, args: tuple[object, ...], result: object) -> None:
    """A linear layer's hook, which swaps the input that it saved for a way to make it again."""
    if is_compiling() or (output := latest.thread.output) is None or type(result) is not Tensor:
        return
    # Past a detached input, the backward would not go on to the call whose tensors we need.
    if not (args and getattr(args[0], "grad_fn", None)):
        return
    if (
        (recomputation := output.recomputation)
        and latest.unchanged(output())
        and not blocking_mode_now()
    ):
        for saved, handle in saved_inputs(result.grad_fn):
            if type(saved) is Tensor and recomputation.replaces(saved):
                handle.register_hooks(recomputation.pack, recomputation.unpack)
