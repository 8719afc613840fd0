"""Version 1 of the pickles names this function."""

from __future__ import annotations

from torch import nn

from normswap.fuse.marks import Role
from normswap.swap.blocks import fused_class


def block_class(base: type[nn.Module], norms: tuple[str, ...]) -> type[nn.Module]:
    return fused_class(base, tuple((f"self.{name}", Role.NORM.value) for name in norms))
