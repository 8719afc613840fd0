"""The layers, for models that are built with normswap rather than patched."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from normswap import functional
from normswap.reasons import Outcome, Reason
from normswap.runtime import direct
from normswap.runtime.request import NormKind, Request, check_number, check_quant
from normswap.spec import Kernel, Operands, Quant, as_kernel
from normswap.torch_internals import compiler_allows_side_effects, parameters_of

Shape = int | Sequence[int]


class _CountsSwapped(abc.ABCMeta):
    """Makes a swapped norm an instance of the layer that computes the same.

    Real inheritance would make a hand-written norm an `nn.LayerNorm` or an `nn.RMSNorm`, and so
    move it to another weight-decay group.
    """

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls) or type.__instancecheck__(cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        layer = getattr(subclass, "_normswap_layer", subclass)
        return type.__subclasscheck__(cls, subclass) or type.__subclasscheck__(cls, layer)


class Layer(nn.Module, metaclass=_CountsSwapped):
    """What all the layers share."""

    _kind: ClassVar[NormKind]
    _outcome: Outcome = Reason.NOT_RUN

    eps: Any
    weight: Any
    bias: Any

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_outcome"}

    def _operands(self, x: Tensor, residual: Tensor | None = None) -> Operands:
        if is_compiling():
            if compiler_allows_side_effects():
                self.__dict__["_outcome"] = Reason.COMPILED
        elif "weight" in (stored := parameters_of(self)) and "bias" in stored:
            # Several microseconds faster than `self.weight`.
            return Operands(x, stored["weight"], stored["bias"], residual)
        return Operands(x, self.weight, self.bias, residual)


class FusedNorm(Layer):
    """What the layers that normalise their last axes share."""

    normalized_shape: tuple[int, ...]

    def _configure(self, kernel: Kernel | str, quant: Quant | None, dropout: float) -> None:
        check_quant(quant)
        check_number("dropout", dropout, 0, 1)
        self.kernel, self.quant, self.dropout = as_kernel(kernel), quant, dropout

    def _add_parameter(
        self, name: str, wanted: bool, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        values = torch.empty(self.normalized_shape, device=device, dtype=dtype)
        self.register_parameter(name, nn.Parameter(values) if wanted else None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if getattr(self, "bias", None) is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, *, residual: Tensor | None = None) -> Any:
        """Returns `y`, or `(y, residual_out)` if there is a `residual`."""
        operands = self._operands(input, residual)
        shape, dropout = tuple(self.normalized_shape), self.dropout if self.training else 0.0
        if has_torch_function_variadic(input, operands.weight, operands.bias, residual):
            weight, bias = self.weight, self.bias
            axis = tuple(range(-len(shape), 0)) if weight is None and len(shape) > 1 else None
            options = {"axis": axis, "residual": residual, "quant": self.quant, "dropout": dropout}
            function = functional.BY_KIND[self._kind]
            return function(input, weight, bias, self.eps, self.kernel, **options)
        request = Request(self._kind, self.eps, self.kernel, None, None, dropout, shape)
        return direct.norm(request, operands, self.quant, self)

    def extra_repr(self) -> str:
        parts = [str(self.normalized_shape), f"eps={self.eps}", f"kernel={self.kernel}"]
        parts += [f"quant={self.quant}"] if self.quant else []
        parts += [f"dropout={self.dropout}"] if self.dropout else []
        return ", ".join(parts)


class FusedLayerNorm(FusedNorm, nn.LayerNorm):
    """An `nn.LayerNorm` that can also drop, add a residual and quantise, in one kernel."""

    _kind = "layer"

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        kernel: Kernel | str = "auto",
        quant: Quant | None = None,
        dropout: float = 0.0,
    ) -> None:
        shape = _as_list(normalized_shape)
        nn.LayerNorm.__init__(self, shape, eps, elementwise_affine, bias, device, dtype)
        self._configure(kernel, quant, dropout)


class FusedRMSNorm(FusedNorm, nn.RMSNorm):
    """An `nn.RMSNorm` that can also have a bias, drop, add a residual and quantise."""

    _kind = "rms"

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        kernel: Kernel | str = "auto",
        quant: Quant | None = None,
        dropout: float = 0.0,
    ) -> None:
        nn.RMSNorm.__init__(
            self, _as_list(normalized_shape), eps, elementwise_affine, device, dtype
        )
        self._add_parameter("bias", bias and elementwise_affine, device, dtype)
        self.reset_parameters()
        self._configure(kernel, quant, dropout)


class SwishLayerNorm(FusedNorm):
    """The activation `x * sigmoid(layer_norm(x))`."""

    _kind = "swish"

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        kernel: Kernel | str = "auto",
        quant: Quant | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = tuple(_as_list(normalized_shape)), eps
        self.elementwise_affine = elementwise_affine
        self._add_parameter("weight", elementwise_affine, device, dtype)
        self._add_parameter("bias", bias and elementwise_affine, device, dtype)
        self.reset_parameters()
        self._configure(kernel, quant, dropout)


class FusedGroupNorm(Layer, nn.GroupNorm):
    """An `nn.GroupNorm` that reads a channels-last input in place."""

    _kind = "group"

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        *args: Any,
        kernel: Kernel | str = "auto",
        **kwargs: Any,
    ) -> None:
        nn.GroupNorm.__init__(self, num_groups, num_channels, *args, **kwargs)
        self.kernel = as_kernel(kernel)

    def forward(self, input: Tensor) -> Tensor:
        operands = self._operands(input)
        if has_torch_function_variadic(input, operands.weight, operands.bias):
            return functional.group_norm(
                input, self.num_groups, self.weight, self.bias, self.eps, self.kernel
            )
        request = Request("group", self.eps, self.kernel, groups=self.num_groups)
        return direct.run(request, operands, self).y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={self.kernel}"


def _as_list(shape: Shape) -> list[int]:
    return list(shape) if isinstance(shape, Sequence) else [shape]
