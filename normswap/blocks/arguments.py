"""A block's arguments and results: their tensors, and stand-ins for what it only passes on."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor

from normswap.blocks.snapshot import CONSTANTS
from normswap.integrations import caches
from normswap.reasons import Reasons, Unsupported

Skeleton = tuple[type, Any]
"""A type, with a constant, a position, or the skeletons of a container's items. It is hashable."""


class ArgumentReason(Reasons):
    NO_TENSOR = "it is given no tensor"
    CHANGED = "it changes a list or a dictionary that it is given"
    USES_OBJECT = "it uses a {}, which is neither a constant nor a tensor that we can pass"
    RETURNS_OBJECT = "it returns a {}, which is neither a tensor nor a constant"


class Bucketed:
    """An argument of ours, which says that the batch was rounded up to one of a few sizes.

    Attributes:
        padded_ratio: how many times as many tokens the padded batch has.
    """

    padded_ratio = 1.0

    def parts(self) -> tuple[object, ...]:
        """The tensors and constants from which the class makes it again."""
        raise NotImplementedError


class Withheld:
    """Stands in for an argument that we cannot follow. Many blocks pass such ones on unread.

    An empty cache can be updated. It is given the keys and values after the block.
    """

    original: Any
    _updates: list[tuple[int, Tensor, Tensor]] | None
    _was_used = False

    def __init__(self, value: object) -> None:
        vars(self).update(original=value, _cls=value.__class__, _updates=[])

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """`isinstance` takes the same branch as with the argument itself."""
        return vars(self)["_cls"]

    def _refuse(self, *_: object) -> NoReturn:
        vars(self)["_was_used"] = True
        raise Unsupported(ArgumentReason.USES_OBJECT(self.__class__.__name__))

    __getattr__ = __setattr__ = __getitem__ = __setitem__ = _refuse
    __bool__ = __iter__ = __len__ = __call__ = __eq__ = __ne__ = __hash__ = __str__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise Unsupported(ArgumentReason.USES_OBJECT("Tensor"))

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        # A checkpoint's recomputation comes after the updates have been handed over.
        if self._updates is not None:
            if not caches.is_growing(self.__class__):
                self._refuse()
            if any(layer == layer_idx for layer, _, _ in self._updates):
                raise Unsupported(ArgumentReason.USES_OBJECT("filled cache"))
            self._updates.append((layer_idx, keys, values))
        return keys, values

    def require_unused(self) -> None:
        """The block may have caught the refusal, and taken a branch that it otherwise would not."""
        if self._was_used:
            self._refuse()

    def take_updates(self) -> list[tuple[int, Tensor, Tensor]]:
        updates, vars(self)["_updates"] = self._updates, None
        return updates or []


def require_empty(cache: Any, layer: int) -> None:
    """Only then does updating a cache return the very keys and values that it is given."""
    while type(cache) is Withheld:
        cache = cache.original
    if cache.get_seq_length(layer):
        raise Unsupported(ArgumentReason.USES_OBJECT("filled cache"))


def _position(value: object, values: list[Any]) -> int:
    """Where `value` is in `values`, to which it is added if it is new."""
    for i, other in enumerate(values):
        if other is value:
            return i
    values.append(value)
    return len(values) - 1


def flatten(value: Any, tensors: list[Tensor], objects: list[object]) -> Skeleton:
    kind = type(value)
    if kind in CONSTANTS:
        return kind, value
    if issubclass(kind, Tensor):
        return Tensor, _position(value, tensors)
    if kind is tuple or kind is list:
        return kind, tuple([flatten(item, tensors, objects) for item in value])
    if kind is dict:
        return dict, (
            flatten([*value], tensors, objects),
            flatten([*value.values()], tensors, objects),
        )
    if issubclass(kind, Bucketed):
        return kind, flatten(value.parts(), tensors, objects)
    if issubclass(kind, enum.Enum):
        return kind, value
    return Withheld, (_position(value, objects), value.__class__)


def unflatten(skeleton: Skeleton, tensors: Sequence[Tensor], objects: Sequence[object]) -> Any:
    kind, content = skeleton
    if kind is Tensor:
        return tensors[content]
    if kind is tuple or kind is list:
        return kind([unflatten(item, tensors, objects) for item in content])
    if kind is dict:
        return dict(zip(*[unflatten(part, tensors, objects) for part in content], strict=True))
    if issubclass(kind, Bucketed):
        return kind(*unflatten(content, tensors, objects))
    return objects[content[0]] if kind is Withheld else content


def tensors_in(value: Any) -> list[Tensor]:
    found, waiting = [], [value]
    while waiting:
        if (kind := type(item := waiting.pop())) in (tuple, list, dict):
            waiting += reversed(item.values() if kind is dict else item)
        elif issubclass(kind, Tensor):
            found.append(item)
    return found


def bucket_among(args: Sequence[object], kwargs: Mapping[str, object]) -> Bucketed | None:
    found: list[Any] = [
        value for value in (*args, *kwargs.values()) if issubclass(type(value), Bucketed)
    ]
    return next(iter(found), None)
