"""Binding a kernel that has no `Spec`, such as a feature's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from normswap.layout import dense_strides
from normswap.reasons import Fallback, Unsupported
from normswap.runtime import backend
from normswap.spec import Kernel
from normswap.torch_internals import current_device, empty_strided_cuda

if TYPE_CHECKING:
    from normswap.launch.compile import DeviceProperties, Launch

Run = Callable[..., None]
"""Takes the tensors in the order of the launch's first argument, and then its per-call numbers."""


def may_switch(device: torch.device) -> bool:
    """Whether another device may be the current one when this one is used."""
    return device.type == "cuda" and torch.cuda.device_count() > 1


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Any]:
    """A function that allocates an empty tensor with the least CPU overhead."""
    if device.type == "cuda" and not may_switch(device):
        return functools.partial(empty_strided_cuda, tuple(shape), dense_strides(shape), dtype)
    return functools.partial(torch.empty, shape, dtype=dtype, device=device)


@functools.lru_cache(maxsize=2048)
def bind(
    describe: Callable[..., Launch], kernel: Kernel, device: torch.device, *settings: Any
) -> Run | Fallback:
    """Compiles the launch `describe(*settings)`. Returns the reason if it does not build."""

    def make(card: DeviceProperties) -> Run:
        launch = describe(*settings)
        return launch.bind(card, {name: i for i, name in enumerate(launch.arguments[0]._fields)})

    try:
        run = backend.build(kernel, device, make)
    except Unsupported as error:
        return error.fallback

    def on_device(tensors: Sequence[Tensor | None], *numbers: int) -> None:
        if current_device() == device.index:
            return run(tensors, *numbers)
        with torch.cuda.device(device):
            return run(tensors, *numbers)

    return on_device if may_switch(device) else run
