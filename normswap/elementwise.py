"""`normal`, `normal_` and `logit_`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from normswap.layout import describe
from normswap.reasons import Fallback
from normswap.runtime import backend, launcher
from normswap.runtime.autograd import draw_seed
from normswap.runtime.cache import LayoutCache
from normswap.runtime.modes import blocking_mode
from normswap.runtime.request import check_float, check_number
from normswap.spec import Kernel, as_kernel
from normswap.torch_internals import assert_async

_SMALL = 2**22
"""Below this many elements the launch is most of the time, and ATen's is cheaper."""

_launches: LayoutCache[launcher.Run | Fallback] = LayoutCache()


def normal(
    mean: Tensor | float,
    std: Tensor | float,
    *,
    generator: torch.Generator | None = None,
    kernel: Kernel | str = "auto",
) -> Tensor:
    """Draws from normal distributions. At least one argument is a tensor; two broadcast."""
    if has_torch_function_variadic(mean, std):
        options: Any = {"generator": generator, "kernel": kernel}
        return handle_torch_function(normal, (mean, std), mean, std, **options)
    tensors = [moment for moment in (mean, std) if isinstance(moment, Tensor)]
    if not tensors:
        raise TypeError("mean or std must be a tensor; use normal_ to fill one from two numbers.")
    first, last = tensors[0], tensors[-1]
    if first.device != last.device:
        raise ValueError(f"mean is on device {first.device}, but std is on {last.device}.")
    _check_moments(mean, std)
    shape = torch.broadcast_shapes(first.shape, last.shape)
    out = first.new_empty(shape, dtype=torch.promote_types(first.dtype, last.dtype))
    return _fill_normal(out, mean, std, generator, as_kernel(kernel))


def normal_(
    x: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    generator: torch.Generator | None = None,
    kernel: Kernel | str = "auto",
) -> Tensor:
    """Fills `x`, at any strides, with draws from one normal distribution. Returns `x`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(
            normal_, (x,), x, mean, std, generator=generator, kernel=kernel
        )
    check_float("x", x)
    check_number("mean", mean)
    check_number("std", std, 0)
    if _needs_torch_to_write(x):
        return x.copy_(_fill_normal(x.new_empty(x.shape), mean, std, generator, as_kernel(kernel)))
    return _fill_normal(x, mean, std, generator, as_kernel(kernel))


def logit_(x: Tensor, eps: float | None = None, *, kernel: Kernel | str = "auto") -> Tensor:
    """`log(x / (1 - x))` in place, after clamping to `[eps, 1 - eps]` if given. Returns `x`."""
    if has_torch_function_variadic(x):
        return handle_torch_function(logit_, (x,), x, eps, kernel=kernel)
    check_float("x", x)
    if eps is not None:
        check_number("eps", eps)
    kernel = as_kernel(kernel)
    if _uses_triton(kernel, [x]):
        if _needs_torch_to_write(x):
            return x.copy_(_Logit.apply(x.clone(), eps, kernel))
        if _launch(kernel, x, eps=-1.0 if eps is None else eps):
            return x
    if x.is_cpu and x.dtype.itemsize < 4:
        # PyTorch's CPU kernel would round eps and the odds to the half type.
        return x.copy_(x.float().logit(eps))
    return x.logit_(eps)


class _Logit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float | None, kernel: Kernel) -> Tensor:
        ctx.save_for_backward(x)
        ctx.eps = eps
        return logit_(x.clone(), eps, kernel=kernel)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return torch.ops.aten.logit_backward(gradients[0], *ctx.saved_tensors, ctx.eps), None, None


def _check_moments(mean: Tensor | float, std: Tensor | float) -> None:
    (check_float if isinstance(mean, Tensor) else check_number)("mean", mean)
    if not isinstance(std, Tensor):
        return check_number("std", std, 0)
    check_float("std", std)
    message = "std must be at least 0 everywhere."
    if not std.is_cpu or torch.compiler.is_compiling():
        assert_async((std >= 0).all(), message)
    elif not (std >= 0).all():
        raise ValueError(message)


def _fill_normal(
    out: Tensor, mean: Any, std: Any, generator: torch.Generator | None, kernel: Kernel
) -> Tensor:
    moments = [m.detach().expand(out.shape) if isinstance(m, Tensor) else None for m in (mean, std)]
    given = tuple([0.0 if isinstance(m, Tensor) else m for m in (mean, std)])
    if _uses_triton(kernel, [out, *moments]):
        seed = draw_seed(out.device, generator)
        if _launch(kernel, out, moments, seed, mean=given[0], std=given[1]):
            return out
    if moments[0] is None and moments[1] is None:
        return out.normal_(mean, std, generator=generator)
    mean, std = [number if m is None else m for m, number in zip(moments, given, strict=True)]
    return out.normal_(generator=generator).mul_(std).add_(mean)


def _needs_torch_to_write(x: Tensor) -> bool:
    """Whether autograd must see the write, or PyTorch would refuse it."""
    if torch.compiler.is_compiling():
        return False
    return (
        (x.requires_grad and torch.is_grad_enabled())
        or (x.is_inference() and not torch.is_inference_mode_enabled())
        or any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape, strict=True))
    )


def _uses_triton(kernel: Kernel, tensors: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling() or blocking_mode() or (views := describe(tensors)) is None:
        return False
    out, *_ = present = [view for view in views if view]
    is_small = kernel is Kernel.AUTO and math.prod(out.shape) < _SMALL
    has_data = all(view.has_data for view in present)
    return not backend.why_not_triton(kernel, out.device) and has_data and not is_small


def _launch(
    kernel: Kernel,
    out: Tensor,
    moments: Sequence[Tensor | None] = (None, None),
    seed: Tensor | None = None,
    **numbers: float,
) -> bool:
    """Writes draws to `out` if there is a `seed`, else its logits. Returns whether Triton could."""
    from normswap.launch import pointwise

    tensors = pointwise.IO._make((out, *moments, seed))
    context = kernel, pointwise.Numbers(**numbers)
    if (run := _launches.get(tensors, context)) is None:
        views = describe(tensors) or ()
        run = launcher.bind(pointwise.launch, kernel, out.device, pointwise.IO(*views), context[1])
        _launches.put(tensors, views, context, run)
    if isinstance(run, Fallback):
        return False
    run(tensors)
    torch.autograd.graph.increment_version(out)
    return True
