"""The launches of `normal` and `logit_`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton

from normswap.kernels.pointwise import BLOCK, logit_kernel, normal_kernel
from normswap.launch.compile import (
    TRITON_DTYPES,
    DeviceProperties,
    Integer,
    Launch,
    Pointer,
    device_properties,
)
from normswap.launch.geometry import merge


class IO(NamedTuple):
    out: Any
    mean: Any = None
    std: Any = None
    seed: Any = None


class Numbers(NamedTuple):
    mean: float = 0.0
    std: float = 0.0
    eps: float = -1.0


def launch(metas: IO, numbers: Numbers, card: DeviceProperties | None = None) -> Launch:
    """A launch over "out" in memory order: normal samples if there is a seed, else logits."""
    views = {name: meta for name, meta in metas._asdict().items() if meta}
    card = card or device_properties(metas.out.device)
    out, strided = views["out"], [name for name in views if name != "seed"]
    sizes, levels = merge(out.shape, out.order, [views[name].strides for name in strided])
    count, wide = math.prod(sizes), torch.promote_types(out.dtype, torch.float32)
    pointers = {n: Pointer(n, v.dtype, math.gcd(v.misalignment, 16)) for n, v in views.items()}
    strides = {
        name: tuple(1 if step == 1 else _integer(step) for step in steps)
        for name, steps in zip(strided, levels, strict=True)
    }
    arguments = (
        IO._make(map(pointers.get, IO._fields)),
        IO._make(map(strides.get, IO._fields)),
        tuple(map(_integer, sizes)),
        _integer(count),
        Numbers._make(map(float, numbers)),
        TRITON_DTYPES[wide],
        bool(card.target and card.target.backend == "cuda" and wide == torch.float32),
    )
    kernel = normal_kernel if "seed" in views else logit_kernel
    # Keeps the logarithm of a subnormal number finite.
    options = (("enable_reflect_ftz", kernel is normal_kernel),)
    return Launch(kernel, (triton.cdiv(count, BLOCK.value), 1), arguments, 4, options)


def _integer(value: int) -> Integer:
    return Integer(value, 16 if value % 16 == 0 else 1)
