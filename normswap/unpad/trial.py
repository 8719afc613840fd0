"""Showing by experiment that a block which runs padded ignores the values at padded positions.

The unpadded blocks before it leave other values there. If it ranks or counts them, no gradient
shows that. The trial uses the batch at hand, since we may not understand the block's arguments.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

from normswap.blocks.arguments import tensors_in
from normswap.blocks.generators import HostGenerators
from normswap.blocks.snapshot import Snapshot
from normswap.integrations import output_capturing
from normswap.unpad.call import Arguments, Forward, call_with
from normswap.unpad.packing import Tables
from normswap.unpad.sandbox import sandbox
from normswap.unpad.verification import agreement, epsilon_of

_TOKENS_AT_ONCE = 1024
"""They are compared in float64."""


class Trial:
    """Made before the block's real run, which may fill a cache among its arguments."""

    def __init__(self, forward: Forward, args: Any, kwargs: Any, tables: Tables) -> None:
        self.forward, self.shape = forward, tables.shape
        arguments: Arguments = {**dict(enumerate(args)), **kwargs}
        self.tensors = {key: t for key, t in arguments.items() if isinstance(t, Tensor)}
        self.x = next(iter(self.tensors.values()))
        self.is_padding = torch.zeros(self.shape, dtype=torch.bool, device=self.x.device)
        self.is_padding.view(-1)[tables.dropped.to(self.x.device)] = True
        self.others: Arguments | None = None
        with contextlib.suppress(Exception):
            self.others = _copied(arguments | dict.fromkeys(self.tensors))

    @torch.no_grad()
    def passes(self) -> bool:
        """Whether the real tokens' results stay as they are, whatever the padding holds."""
        if self.others is None:
            return False
        expected, epsilon = self._run(self.x)
        for filling in self._fillings():
            results, _ = self._run(self.x.index_put((self.is_padding,), filling))
            for ours, theirs in zip(results, expected, strict=True):
                given = self._real(self.x)[: len(ours)]
                parts = [t.split(_TOKENS_AT_ONCE) for t in (ours, theirs, given)]
                if not all(
                    agreement(a, b, x, epsilon).all() for a, b, x in zip(*parts, strict=True)
                ):
                    return False
        return bool(expected)

    def _fillings(self) -> list[Tensor]:
        """One vector and its opposite send all padding to the same experts, and then to none."""
        padding = self.x[self.is_padding]
        generator = torch.Generator(padding.device).manual_seed(0)
        noise = torch.empty_like(padding).normal_(generator=generator) * self.x.std()
        return [noise, noise[0], -noise[0]]

    def _run(self, x: Tensor) -> tuple[list[Tensor], float]:
        tensors = {key: x if t is self.x else t for key, t in self.tensors.items()}
        with (
            contextlib.ExitStack() as undo,
            output_capturing.diverted(output_capturing.state()),
            sandbox(x.device, None) as audit,
        ):
            # The sandbox sees to PyTorch's generators.
            undo.callback(HostGenerators().restore)
            output = call_with(self.forward, _copied(self.others) | tensors)
        results = [self._real(t) for t in tensors_in(output) if t.shape[:2] == self.shape]
        # A statistic of the whole batch must not change either.
        results += [t.reshape(1, 1) for t in tensors_in(output) if results and t.numel() == 1]
        return results, epsilon_of(audit, x.device)

    def _real(self, tensor: Tensor) -> Tensor:
        rows = tensor[~self.is_padding.to(tensor.device)]
        return rows.reshape(len(rows), -1)


def _copied(value: Any) -> Any:
    """Activations are shared, such as a cache's keys. The sandbox refuses to write to them."""
    found = Snapshot()
    found.add(value)
    memo = {id(t): t if t.requires_grad else t.clone() for t in found.tensors}
    return copy.deepcopy(value, memo)
