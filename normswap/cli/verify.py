"""Running a swapped norm against its original, forward and backward."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normswap.recognize.modules import argument_names
from normswap.recognize.probe import recognize
from normswap.swap.patching import patch, unpatch
from normswap.swap.reporting import report

_ROWS = 16


@dataclass(frozen=True)
class Check:
    """The largest errors against float64, over the output and the gradients.

    `passed` means that Triton ran and that each tensor meets the accuracy rule: at most twice
    the original's error, plus one unit in the last place.
    """

    output_error: float
    original_output_error: float
    gradient_error: float
    original_gradient_error: float
    passed: bool
    reason: str = ""


def verify_norm(module: nn.Module, dtype: torch.dtype) -> Check:
    """Checks a copy of `module` with random parameters, on the GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)

    def random(shape: Any, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    original = unpatch(copy.deepcopy(module)).to_empty(device=device).to(dtype).requires_grad_()
    for tensor in (*original.parameters(), *original.buffers()):
        tensor.data = 1 + 0.3 * random(tensor.shape)
    form = recognize(original)
    shape = (_ROWS, *form.example[1:])
    inputs = [random(shape) for _ in range(1 + form.has_gate)]
    cotangent = random(shape)
    try:
        _evaluate(original, inputs, cotangent)
    except RuntimeError:
        # Some norms are written for parameters that stay in fp32.
        original.float()

    ours = patch(copy.deepcopy(original), kernel="triton")
    results = [_evaluate(m, inputs, cotangent) for m in (ours, original)]
    with _InFloat64():
        exact = _evaluate(original.double(), [t.double() for t in inputs], cotangent)

    (entry,) = report(ours).swapped
    passed, errors = entry.backend == "triton", []
    for mine, theirs, truth in zip(*results, exact, strict=True):
        error, allowed = [float((t.double() - truth).abs().max()) for t in (mine, theirs)]
        unit = torch.finfo(mine.dtype).eps * 2 ** math.floor(math.log2(truth.abs().max()))
        passed &= error <= 2 * allowed + unit and mine.dtype == theirs.dtype
        errors.append((error, allowed))
    gradient_errors = [max(column) for column in zip(*errors[1:], strict=True)]
    return Check(*errors[0], gradient_errors[0], gradient_errors[1], passed, entry.reason)


def _evaluate(module: nn.Module, inputs: list[Tensor], cotangent: Tensor) -> list[Tensor]:
    x, *gate = leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = module(x, **dict(zip(argument_names(type(module))[1:], gate, strict=False)))
    sources = [*leaves, *module.parameters()]
    gradients = torch.autograd.grad(y, sources, cotangent.to(y.dtype), allow_unused=True)
    return [y.detach(), *[gradient for gradient in gradients if gradient is not None]]


class _InFloat64(TorchFunctionMode):
    """Turns a forward's own casts into casts to float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            is_float = isinstance(value, torch.dtype) and value.is_floating_point
            return torch.float64 if is_float else value

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})
