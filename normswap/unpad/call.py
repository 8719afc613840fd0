"""One call of a block: its mask, its other arguments, and running it on packed tokens."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from normswap.blocks.arguments import Withheld, require_empty
from normswap.blocks.snapshot import CONSTANTS
from normswap.integrations import output_capturing
from normswap.reasons import Reason, Unsupported
from normswap.runtime.modes import autocast_dtype, device_type
from normswap.torch_internals import version_of
from normswap.unpad import conventions
from normswap.unpad.packing import Packing
from normswap.unpad.reasons import UnpadReason

Forward = Callable[..., Any]
Convert = Callable[[Tensor], Tensor]
Arguments = dict[int | str, Any]
"""The positional ones by their positions, and then the keywords."""


class Call:
    """Raises `Unsupported` unless the block is given a batch of sequences, and at most one mask.

    Attributes:
        x: the hidden states, `[rows, length, ...]`.
        place: the mask's key in `arguments`.
    """

    def __init__(self, names: tuple[str, ...], args: tuple[Any, ...], kwargs: Any) -> None:
        self.arguments: Arguments = {**dict(enumerate(args)), **kwargs}
        tensors = {key: t for key, t in self.arguments.items() if isinstance(t, Tensor)}
        x = next(iter(tensors.values()), None)
        if x is None or x.ndim < 3 or not x.is_floating_point():
            raise Unsupported(UnpadReason.NO_PADDING)
        if type(x) is not Tensor or x.is_nested or x.is_meta:
            raise Unsupported(Reason.NOT_PLAIN)
        self.x, self.shape = x, (x.shape[0], x.shape[1])
        square = (x.shape[0], 1, x.shape[1], x.shape[1])
        masks = [k for k, t in tensors.items() if t.shape == square and t.dtype is torch.bool]
        named: int | str = conventions.MASK
        if named in names[: len(args)]:
            named = names.index(conventions.MASK)
        self.place = masks[0] if masks else named
        self.mask: Tensor | None = self.arguments.get(self.place)
        if self.mask is None:
            if conventions.MASK not in names or x.shape[0] > 1 or x.shape[1] < 2:
                raise Unsupported(UnpadReason.NO_PADDING)
        elif (
            type(self.mask) is not Tensor
            or self.mask.shape not in (square, self.shape)
            or self.mask.dtype is not torch.bool
        ):
            raise Unsupported(UnpadReason.MASK_KIND)
        elif self.mask.device != x.device:
            raise Unsupported(UnpadReason.DEVICE)

    @property
    def mask_rank(self) -> int:
        return 0 if self.mask is None else self.mask.ndim

    def signature(self) -> Hashable:
        """Equal for two calls that differ only in their batches."""
        described = [(k, self._describe(v)) for k, v in self.arguments.items() if k != self.place]
        collected = tuple(output_capturing.collected())
        return self.place, tuple(described), autocast_dtype(device_type(self.x)), collected

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in (tuple, list, dict):
            return kind, tuple(map(self._describe, value.items() if kind is dict else value))
        if isinstance(value, Tensor) and (axis := self._token_axis(value)) is not None:
            return value.dtype, value.shape[:axis], value.shape[axis + 2 :]
        if kind in (int, float):
            # A coefficient that leaves zero may switch a branch on.
            return kind, bool(value)
        return value if kind in (bool, str) or isinstance(value, enum.Enum) else kind

    def _token_axis(self, tensor: Tensor) -> int | None:
        """Where `rows, length` are. Multimodal positions have another axis before them."""
        rows, length = self.shape
        pairs = enumerate(zip(tensor.shape, tensor.shape[1:3], strict=False))
        return next((axis for axis, pair in pairs if pair in ((rows, length), (1, length))), None)

    def converted(self, convert: Convert) -> tuple[Arguments, list[Withheld]]:
        """New arguments, where `convert` has replaced each tensor of `[rows, length, ...]`.

        Also returns what stands in for those that are neither such tensors nor constants.
        """
        withheld: list[Withheld] = []
        arguments = {
            key: None if key == self.place else self._convert(value, convert, withheld)
            for key, value in self.arguments.items()
        }
        return arguments, withheld

    def _convert(self, value: Any, convert: Convert, withheld: list[Withheld]) -> Any:
        kind = type(value)
        if kind in CONSTANTS or isinstance(value, enum.Enum) or (kind is Tensor and not value.ndim):
            return value
        if kind in (tuple, list, dict):
            items = value.items() if kind is dict else value
            return kind([self._convert(item, convert, withheld) for item in items])
        if kind is Tensor and (axis := self._token_axis(value)) is not None:
            return convert(value.movedim(0, 2)).movedim(2, 0) if axis else convert(value)
        if callable(value):
            # A stand-in would not notice `activation is torch.relu`.
            raise Unsupported(UnpadReason.CALLABLE)
        withheld.append(Withheld(value))
        return withheld[-1]

    def run_packed(self, forward: Forward, packing: Packing, style: conventions.Style) -> Any:
        earlier, packing.shared = packing.shared, {}

        def gather(padded: Tensor) -> Tensor:
            if padded is self.x:
                return packing.gather(padded)
            if padded.requires_grad:
                return packing.gather(padded.expand(*self.shape, *padded.shape[2:]))
            key = id(padded), version_of(padded)
            packing.shared[key] = earlier.get(key) or (
                padded,
                packing.tables.packed_rows(padded.expand(*self.shape, *padded.shape[2:])),
            )
            return packing.shared[key][1]

        arguments, withheld = self.converted(gather)
        output, collected, cached = run(forward, arguments, self.place, withheld, packing, style)
        for cache, layer, *_ in cached:
            require_empty(withheld[cache], layer)
        for key, values in collected.items():
            output_capturing.collected()[key] += values
        for cache, layer, keys, values in cached:
            withheld[cache].original.update(keys.transpose(1, 2), values.transpose(1, 2), layer)
        return output


def run(
    forward: Forward,
    arguments: Arguments,
    place: int | str,
    withheld: list[Withheld],
    packing: Packing,
    style: conventions.Style | None,
) -> tuple[Any, dict[str, Any], list[Any]]:
    """The block's output, what it gave to output collectors, and to the cache; all padded.

    The arguments are packed, or without a `style`, padded.
    """
    mask, argument, keywords = style.arguments(packing) if style else (None, packing.mask, {})
    with output_capturing.diverted(output_capturing.state()) as collected:
        output = call_with(forward, arguments | {place: argument} | keywords)
    if mask is not None and not mask.was_used:
        raise Unsupported(UnpadReason.MASK_USE)
    for each in withheld:
        each.require_unused()
    cached = [
        (position, layer, keys.transpose(1, 2), values.transpose(1, 2))
        for position, each in enumerate(withheld)
        for layer, keys, values in each.take_updates()
    ]
    if style is None:
        return output, collected, cached
    cached = [(to, at, _scattered(k, packing), _scattered(v, packing)) for to, at, k, v in cached]
    collected = {key: _scattered(values, packing) for key, values in collected.items()}
    return _scattered(output, packing), collected, cached


def call_with(forward: Forward, arguments: Arguments) -> Any:
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return forward(*args, **kwargs)


def _scattered(value: Any, packing: Packing) -> Any:
    if value is None:
        return None
    if type(value) in (tuple, list):
        return type(value)(_scattered(item, packing) for item in value)
    if type(value) is Tensor and value.shape[:2] == (1, packing.size):
        return packing.scatter(value)
    if type(value) is Tensor and value.shape[:1] == (packing.size,):
        return packing.scatter(value.unsqueeze(0)).flatten(0, 1)
    raise Unsupported(UnpadReason.OUTPUT)
