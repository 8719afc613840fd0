"""The arguments of `patch`, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from normswap.spec import Kernel, as_kernel

Rule = str | type
"""A glob pattern or a class, in `exclude`."""


@dataclass
class Options:
    kernel: Kernel
    fuse: bool = True
    exclude: tuple[Rule, ...] = ()
    strict: bool = False
    recompute: bool = False
    replay: bool | None = None
    unpad: bool | None = None

    def __post_init__(self) -> None:
        if self.recompute and not self.fuse:
            raise ValueError("recompute=True needs fuse=True.")
        for name, value in {"replay": self.replay, "unpad": self.unpad}.items():
            if value not in (None, True, False):
                raise TypeError(f"{name} is None, True or False, got {value!r}.")

    def turns_on(self, option: bool | None) -> bool:
        """For `replay` and `unpad`, and with `None` for whatever else is on by default."""
        return (self.fuse and self.kernel is not Kernel.PYTORCH) if option is None else option

    @classmethod
    def parse(cls, kernel: Kernel | str, exclude: Rule | Iterable[Rule], **flags: Any) -> Options:
        return cls(as_kernel(kernel), exclude=_as_rules(exclude), **flags)


def _as_rules(exclude: Rule | Iterable[Rule]) -> tuple[Rule, ...]:
    single = isinstance(exclude, (str, type, nn.Module)) or not isinstance(exclude, Iterable)
    rules = (exclude,) if single else tuple(exclude)  # type: ignore[arg-type]
    for rule in rules:
        if not isinstance(rule, (str, type)):
            raise TypeError(f"exclude holds classes or glob patterns, got {type(rule).__name__}.")
    return rules  # type: ignore[return-value]
