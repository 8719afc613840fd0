"""The accuracy rule, applied to one piece of code and its replacement, forward and backward."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Check:
    """The largest errors against float64, over the outputs and the gradients.

    `passed` means that Triton ran and that each tensor meets the accuracy rule: at most twice
    the original's error, plus one unit in the last place. `reason` says why Triton did not run.
    """

    output_error: float
    original_output_error: float
    gradient_error: float
    original_gradient_error: float
    passed: bool
    reason: str = ""


class Evaluation(NamedTuple):
    outputs: list[Tensor]
    gradients: list[Tensor]


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


class Noise:
    """Seeded normal values, which are the same on every device."""

    def __init__(self, dtype: torch.dtype, seed: int = 0) -> None:
        self.dtype, self.generator = dtype, torch.Generator().manual_seed(seed)

    def __call__(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self.generator).to(device(), self.dtype)


def evaluate(
    code: Callable[..., Any],
    inputs: Sequence[Tensor],
    dtype: torch.dtype,
    mode: TorchFunctionMode | None = None,
) -> Evaluation:
    """The gradients are of `inputs` and a module's parameters, for cotangents drawn in `dtype`."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with mode or contextlib.nullcontext():
        # The code may write to its input, which autograd does not allow on a leaf.
        result = code(*[leaf.clone() for leaf in leaves])
    outputs = [result] if isinstance(result, Tensor) else list(result)
    noise = Noise(dtype, seed=1)
    gradients = torch.autograd.grad(
        outputs,
        [*leaves, *(code.parameters() if isinstance(code, nn.Module) else ())],
        [noise(y.shape).to(y.dtype) for y in outputs],
        allow_unused=True,
    )
    return Evaluation([y.detach() for y in outputs], [g for g in gradients if g is not None])


def evaluate_exactly(
    code: Callable[..., Any], inputs: Sequence[Tensor], dtype: torch.dtype
) -> Evaluation:
    """A module must have been converted to float64."""
    return evaluate(code, [tensor.double() for tensor in inputs], dtype, _InFloat64())


def judge(ours: Evaluation, original: Evaluation, exact: Evaluation, reason: str | None) -> Check:
    """`reason` says why `ours` did not run on Triton, and is "" if it did."""
    passed, largest = reason == "", []
    for mine, theirs, truths in zip(ours, original, exact, strict=True):
        passed &= [(t.shape, t.dtype) for t in mine] == [(t.shape, t.dtype) for t in theirs]
        errors, allowed = _errors(mine, truths), _errors(theirs, truths)
        for error, limit, tensor, truth in zip(errors, allowed, theirs, truths, strict=False):
            passed &= error <= 2 * limit + _last_place(truth, tensor.dtype)
        largest += [max(errors, default=math.inf), max(allowed)]
    output, original_output, gradient, original_gradient = largest
    why = "it was never reached" if reason is None else reason
    return Check(output, original_output, gradient, original_gradient, passed, why)


def _errors(tensors: Sequence[Tensor], truths: Sequence[Tensor]) -> list[float]:
    return [
        float((tensor.double() - truth).abs().max()) if tensor.shape == truth.shape else math.inf
        for tensor, truth in zip(tensors, truths, strict=False)
    ]


def _last_place(tensor: Tensor, dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.eps * 2 ** math.floor(math.log2(max(float(tensor.abs().max()), info.tiny)))


class _InFloat64(TorchFunctionMode):
    """Turns a forward's own casts into casts to float64."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: object) -> Any:
            is_float = isinstance(value, torch.dtype) and value.is_floating_point
            return torch.float64 if is_float else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})
