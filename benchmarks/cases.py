"""The single-norm cases: their tensors, their formula in plain PyTorch, and ours."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normswap

EPS = 1e-6
SHAPES = [
    (262144, 128),
    (32768, 576),
    (16384, 768),
    (16384, 1024),
    (8192, 1152),
    (8192, 2048),
    (8192, 3584),
    (16384, 4096),
    (8192, 5120),
    (8192, 8192),
    (4096, 16384),
]


class Case(NamedTuple):
    """`variant` is plain, residual, gate, channels-first, fp32, int8 or fp8."""

    kind: str
    variant: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.variant == "fp32" else torch.bfloat16

    @property
    def quant(self) -> torch.dtype | None:
        return {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(self.variant)

    @property
    def has_second_input(self) -> bool:
        return self.variant in ("residual", "gate") or self.quant is not None

    def tensor(self) -> Tensor:
        return torch.randn(self.shape, dtype=self.dtype, device="cuda")

    def parameters(self) -> list[Tensor]:
        count = 1 if self.kind == "rms" else 2
        return [
            nn.Parameter(torch.randn(self.shape[1], dtype=self.dtype, device="cuda"))
            for _ in range(count)
        ]

    def rotation(self) -> int:
        """How many sets of inputs to cycle through, so that none is still in the L2 cache."""
        return max(2, math.ceil(2**27 / (math.prod(self.shape) * self.dtype.itemsize)))


def _cases(kinds: str, variant: str, *shapes: tuple[int, ...]) -> list[Case]:
    return [Case(kind, variant, shape) for kind in kinds.split() for shape in shapes]


_USUAL = [(16384, 768), (8192, 2048), (16384, 4096)]
_QUANTISED = [(16384, 1024), (8192, 2048), (8192, 4096), (8192, 8192)]
CASES = [
    *_cases("rms layer", "plain", *SHAPES),
    *_cases("rms layer", "residual", *_USUAL),
    *_cases("rms layer", "fp32", *_USUAL),
    *_cases("rms", "gate", (262144, 128), (8192, 2048), (16384, 4096)),
    *_cases("layer", "channels-first", (128, 96, 56, 56), (128, 192, 28, 28), (16, 256, 64, 64)),
    *_cases("swish", "plain", (524288, 64), (262144, 128), (131072, 256), (65536, 512)),
    *_cases("rms", "int8", *_QUANTISED),
    *_cases("rms", "fp8", *_QUANTISED),
]


def eager_rms(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    return weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def aten_norm(x: Tensor, *parameters: Tensor) -> Tensor:
    function = F.rms_norm if len(parameters) == 1 else F.layer_norm
    return function(x, x.shape[-1:], *parameters, EPS)


def liger_norm(x: Tensor, *parameters: Tensor, offset: float = 0.0, eps: float = EPS) -> Tensor:
    """With the settings of Liger's own model patches, which reuse the gradient's memory."""
    from liger_kernel.ops import LigerLayerNormFunction, LigerRMSNormFunction

    if len(parameters) == 2:
        return LigerLayerNormFunction.apply(x, *parameters, eps)
    mode = "gemma" if offset else "llama"
    return LigerRMSNormFunction.apply(x, *parameters, eps, offset, mode, not offset)


def composed(case: Case, norm: Callable[..., Tensor], parameters: list[Tensor]) -> Any:
    """The case around a peer's plain norm."""

    def function(x: Tensor, other: Any = None) -> Any:
        if case.variant == "channels-first":
            return norm(x.movedim(1, -1), *parameters).movedim(-1, 1)
        if case.variant == "gate":
            return (norm(x, *parameters) * F.silu(other.float())).to(x.dtype)
        if other is None:
            y = norm(x, *parameters)
            return x * y.sigmoid() if case.kind == "swish" else y
        total = x + other
        y = norm(total, *parameters)
        if case.quant is None:
            return y, total
        bound = 127 if case.quant == torch.int8 else 448
        scale = y.float().abs().amax(-1, keepdim=True) / bound
        units = (y.float() / scale).clamp(-bound, bound)
        return (units.round() if bound == 127 else units).to(case.quant), scale, total

    return function


def ours(case: Case, parameters: list[Tensor], package: Any = normswap) -> Any:
    if case.variant == "gate":

        class Gated(nn.Module):
            def forward(self, x: Tensor, gate: Tensor) -> Tensor:
                return (eager_rms(x, self.weight) * F.silu(gate.float())).to(x.dtype)

        module = Gated()
        module.weight = parameters[0]
        return normswap.patch(module, kernel="triton", strict=True)

    function = getattr(
        package.functional, {"swish": "swish_layer_norm"}.get(case.kind, f"{case.kind}_norm")
    )
    options = {"eps": EPS, "kernel": "triton", "quant": case.quant and package.Quant(case.quant)}
    axis = 1 if case.variant == "channels-first" else None
    return lambda x, other=None: function(x, *parameters, axis=axis, residual=other, **options)
