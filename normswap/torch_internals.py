"""Every private PyTorch name that normswap uses, each with a public or harmless fallback."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.utils import _python_dispatch

MISSING: list[str] = []
"""The private names that this PyTorch lacks. A test requires that there are none."""


def _find(path: str, fallback: Any) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(path)
        return fallback


def _empty_strided_cuda(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


# Inductor's allocator skips argument parsing and the dispatcher. It uses the current device.
empty_strided_cuda = _find("_C._dynamo.guards._empty_strided_cuda", _empty_strided_cuda)
# CPU builds lack these two, so their absence is not recorded.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda i: torch.cuda.current_stream(i).cuda_stream
)
tensor_guards = _find("_C._dynamo.guards.TensorGuards", None)
any_autocast = _find("_C._is_any_autocast_enabled", lambda: True)
assert_async = _find("_assert_async", lambda ok, message: torch._check(bool(ok), lambda: message))
dispatch_mode_count = _find("_C._len_torch_dispatch_stack", lambda: 0)
dispatch_modes = _find("utils._python_dispatch._get_current_dispatch_mode_stack", list)
_functorch_active = _find("_C._are_functorch_transforms_active", lambda: False)
_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
_without_modes = _find("utils._python_dispatch._disable_current_modes", contextlib.nullcontext)
TorchDispatchMode = _python_dispatch.TorchDispatchMode


def transformed() -> bool:
    """Whether a tracer or a transform is active that a raw kernel launch would escape."""
    return bool(
        _functorch_active()
        or _jit_tracing()
        or forward_ad._current_level >= 0
        or (dispatch_mode_count() and any(mode.is_infra_mode() for mode in dispatch_modes()))
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without PyTorch's Python wrappers, which serve `torch.func` and `vjp`."""
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides what runs inside from the caller's dispatch modes and saved-tensor hooks."""
    with (
        _without_modes(),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


def has_hooks(module: nn.Module, own_pre_hooks: int = 0) -> bool:
    """Whether calling `module` does more than run its class's `forward`."""
    return bool(
        len(module._forward_pre_hooks) > own_pre_hooks
        or module._forward_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or module_globals._global_forward_pre_hooks
        or module_globals._global_forward_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    )


def compiler_allows_side_effects() -> bool:
    """Whether the code being compiled may set an attribute: not in an export or a checkpoint."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        output = InstructionTranslator.current_tx().output
        return output.current_tracer.parent is None and not output.export
    except (AttributeError, ImportError):
        return False


# What `torch.compiler.assume_constant_result` does, without its second of importing Dynamo.
compiler_allows_side_effects._dynamo_marked_constant = True  # type: ignore[attr-defined]
