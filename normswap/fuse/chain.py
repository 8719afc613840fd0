"""The steps beside a norm, as a call found them, and the stages that they become."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from normswap.layout import TensorMeta, TensorMetas
from normswap.recognize.activation import ActivationFormula
from normswap.runtime.call import Declined
from normswap.spec import FLOAT_DTYPES, Add, Multiply, Round, Stage

Link = Stage | ActivationFormula
"""`Round` stands for a cast here. Each link is made once, so that chains compare by identity."""

RESIDUAL, SHIFT = Add("residual"), Add("shift")
BRANCH_GATE, GATE = Multiply("branch_gate"), Multiply("gate")
cast = functools.cache(Round)
scale = functools.cache(lambda offset: Multiply("scale", float(offset)))


class Chain(NamedTuple):
    """`before` ends in the sum that is returned, if there is one. `casts` follow it."""

    before: tuple[Link, ...] = ()
    casts: tuple[Link, ...] = ()
    after: tuple[Link, ...] = ()


class Lowered(NamedTuple):
    stages: tuple[Stage, ...]
    value: TensorMeta


def lower(
    links: Sequence[Link], value: TensorMeta, operands: TensorMetas, activation: Any = None
) -> Lowered:
    """The stages that take `value` through `links`, rounding where PyTorch's operators would."""
    stages: list[Stage] = []
    for link in links:
        if isinstance(link, ActivationFormula):
            stage, dtype = link.solve_call(activation, value)
            stages.append(stage)
        elif isinstance(link, Round):
            dtype = link.dtype
        else:
            (operand,) = [operands[name] for name in link.operands]
            _check(operand, value, is_first=link is RESIDUAL and BRANCH_GATE not in links)
            dtype = torch.promote_types(value.dtype, operand.dtype)
            if isinstance(link, Multiply) and link.offset:
                link = Multiply(link.operand, link.offset, operand.dtype)
            stages.append(link)
        if dtype not in FLOAT_DTYPES or (dtype is torch.float64) != (value.dtype is torch.float64):
            raise Declined(f"it converts {value.dtype} to {dtype}")
        if any(
            size > 1 and not stride for size, stride in zip(value.shape, value.strides, strict=True)
        ):
            raise Declined("its first operand is broadcast")
        stages.append(Round(dtype))
        value = value.dense(value.order, dtype)
    return Lowered(tuple(stages), value)


def _check(operand: TensorMeta, value: TensorMeta, is_first: bool) -> None:
    """The kernel writes in the order of `value`. PyTorch goes by the first operand that has one."""
    sizes = zip(operand.shape[::-1], value.shape[::-1], strict=False)
    fits = 0 < len(operand.shape) <= len(value.shape) and all(a in (1, b) for a, b in sizes)
    if not fits or operand.shape[-1] != value.shape[-1]:
        raise Declined(f"an operand of shape {operand.shape} does not match one of {value.shape}")
    if operand.device != value.device or operand.dtype not in FLOAT_DTYPES:
        raise Declined("its tensors are not floating-point tensors on one device")
    if operand.shape == value.shape:
        agrees = is_first or operand.order == value.order
    else:
        agrees = all(list(view.order) == sorted(view.order) for view in (operand, value))
    if not agrees:
        raise Declined("its operands lie in memory in different orders")
