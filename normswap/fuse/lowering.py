"""Turning a call's steps into a `Spec`, rounding where PyTorch's operators would."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from normswap.layout import TensorMeta, TensorMetas
from normswap.reasons import Reason, Unsupported
from normswap.recognize.activation import SolvedActivation
from normswap.recognize.probe import NormCallee, NormFormula
from normswap.runtime.autograd import needs_backward
from normswap.spec import FLOAT_DTYPES, Add, Multiply, Round, Spec, Stage


class Lowering:
    """Follows the value from the operand "x" through one step after another.

    Attributes:
        value: the result of the steps so far.
        settings: what the steps' checks found, in their order.
        safe: the operands that the backward may read as they are, because the original code saves
            them too, or because nobody else can reach them.
    """

    def __init__(self, operands: TensorMetas, settings: Iterable[object], is_private: bool) -> None:
        self.operands, self.value = operands, operands["x"]
        self.settings: Iterator[Any] = iter(settings)
        self.safe = {"x"} if is_private else set()
        self._stages: list[Stage] = []
        self._norm: Spec | None = None
        self._sum: torch.dtype | None = None
        self._kept: int | None = None
        # The dtype that the value was last rounded to. A cast may have widened it since.
        self._precision = self.value.dtype

    @property
    def exposed(self) -> set[str]:
        return set(self.operands) - self.safe

    def _saves_value(self) -> None:
        """The original saves the value, which may still be the input "x" itself."""
        self.safe |= {"x"} if self.value is self.operands["x"] else set()

    def _becomes(self, dtype: torch.dtype, *stages: Stage) -> None:
        value = self.value
        if dtype not in FLOAT_DTYPES or (dtype is torch.float64) != (value.dtype is torch.float64):
            raise Unsupported(Reason.CONVERSION(value.dtype, dtype))
        if any(
            size > 1 and not step for size, step in zip(value.shape, value.strides, strict=True)
        ):
            raise Unsupported(Reason.BROADCAST)
        if stages:
            self._stages += stages
            self._precision = dtype
        self.value = value.dense(value.order, dtype)

    def cast(self, dtype: torch.dtype) -> None:
        if dtype is not self.value.dtype:
            is_exact = dtype in (self._precision, torch.float32)
            self._becomes(dtype, *([] if is_exact else [Round(dtype)]))

    def combine(
        self, stage: Add | Multiply, is_first: bool = False, least: torch.dtype | None = None
    ) -> None:
        """`is_first`: the value is the left operand. The other is first widened to `least`."""
        operand, value = self.operands[stage.operand], self.value
        _check_operand(operand, value, is_first)
        if isinstance(stage, Multiply):
            self.safe |= {stage.operand} if value.requires_grad else set()
            if operand.requires_grad:
                self._saves_value()
        dtype = torch.promote_types(value.dtype, least or operand.dtype)
        self._becomes(dtype, stage, Round(dtype))
        self.value = self.value._replace(requires_grad=value.requires_grad or operand.requires_grad)

    def activate(self, activation: SolvedActivation) -> None:
        if activation.saves_input:
            self._saves_value()
        self._becomes(activation.dtype, activation.stage, Round(activation.dtype))

    def keep(self) -> None:
        self._sum, self._kept = self.value.dtype, len(self._stages)

    def normalize(self, formula: NormFormula, callee: NormCallee, *own: str) -> None:
        """`own` names the norm's operands besides its input, its weight and its bias."""
        if self._kept not in (None, len(self._stages)):
            raise Unsupported(Reason.SUM_NARROWED)
        value, prologue = self.value, tuple(self._stages)
        given = {n: self.operands[n] for n in ("weight", "bias", *own) if n in self.operands}
        spec, saved = formula.solve_call(callee, {"x": value, **given})
        self.safe |= saved - {"x"}
        if "x" in saved:
            self._saves_value()
        # The kernel can copy its input for the backward itself, at the cost of one more store.
        can_copy = not (spec.per_channel or spec.prologue) and needs_backward(self.operands)
        if "residual" in self.operands or (can_copy and "x" not in self.safe):
            self._sum = self._sum or self._precision
        self._norm = dataclasses.replace(spec, prologue=prologue + spec.prologue)
        self._stages, self._precision = [Round(spec.out_dtype)], spec.out_dtype
        is_trained = any(meta.requires_grad for meta in (value, *given.values()))
        self.value = value.dense(spec.layout, spec.out_dtype)._replace(requires_grad=is_trained)

    def spec(self) -> Spec:
        y, norm, stages = self.value, self._norm, tuple(self._stages)
        # Storing the output rounds it anyway.
        stages = stages[:-1] if stages[-1:] == (Round(y.dtype),) else stages
        if norm is None:
            return Spec(y.order[-1:], y.dtype, epilogue=stages, layout=y.order)
        if norm.per_channel and (norm.prologue or any(stage.operands for stage in stages)):
            raise Unsupported(Reason.GROUP_NORM)
        others = [meta for name, meta in self.operands.items() if name not in ("weight", "bias")]
        is_plain = norm.axes == (len(y.shape) - 1,) and norm.groups == 1
        if not is_plain and any(meta.shape != y.shape for meta in others):
            raise Unsupported(Reason.BROADCAST_AXES)
        return dataclasses.replace(
            norm,
            epilogue=norm.epilogue + stages,
            out_dtype=y.dtype,
            residual_dtype=self._sum,
        )


def _check_operand(operand: TensorMeta, value: TensorMeta, is_first: bool) -> None:
    """The kernel writes in the order of `value`. PyTorch goes by the first operand that has one."""
    sizes = zip(operand.shape[::-1], value.shape[::-1], strict=False)
    fits = 0 < len(operand.shape) <= len(value.shape) and all(a in (1, b) for a, b in sizes)
    if not fits or operand.shape[-1] != value.shape[-1]:
        raise Unsupported(Reason.SHAPES(operand.shape, value.shape))
    if operand.device != value.device or operand.dtype not in FLOAT_DTYPES:
        raise Unsupported(Reason.NOT_FLOAT)
    if operand.shape == value.shape:
        agrees = is_first or operand.order == value.order
    else:
        agrees = all(list(meta.order) == sorted(meta.order) for meta in (operand, value))
    if not agrees:
        raise Unsupported(Reason.ORDERS)
