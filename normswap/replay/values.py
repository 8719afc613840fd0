"""Arguments and results as a hashable skeleton and a list of tensors."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normswap.blocks.snapshot import CONSTANTS
from normswap.reasons import Unsupported
from normswap.replay.reasons import ReplayReason

Skeleton = tuple[type, Any]
"""A type, with a constant, a tensor's position or the skeletons of a container's items."""


def position(tensor: Tensor, tensors: list[Tensor]) -> int:
    """Where `tensor` is in `tensors`, to which it is added if it is new."""
    for i, other in enumerate(tensors):
        if other is tensor:
            return i
    tensors.append(tensor)
    return len(tensors) - 1


def flatten(value: Any, tensors: list[Tensor]) -> Skeleton:
    kind = type(value)
    if kind in CONSTANTS or isinstance(value, enum.Enum):
        return kind, value
    if isinstance(value, Tensor):
        return Tensor, position(value, tensors)
    if kind in (tuple, list, dict):
        items = value.items() if kind is dict else value
        return kind, tuple([flatten(item, tensors) for item in items])
    raise Unsupported(ReplayReason.OBJECT_PASSED(kind.__name__))


def unflatten(skeleton: Skeleton, tensors: Sequence[Tensor]) -> Any:
    kind, content = skeleton
    if kind in (tuple, list, dict):
        return kind([unflatten(item, tensors) for item in content])
    return tensors[content] if kind is Tensor else content
