"""Plugging `replay/` into a model, as a pair of hooks on each module that calls blocks."""

from __future__ import annotations

from typing import Any

from torch import nn

from normswap.reasons import Outcome, Reason
from normswap.replay.stack import Stack
from normswap.swap.pickles import RESTORERS, restore
from normswap.swap.state import state_of


class PatchedStack(Stack):
    """It knows `exclude`, and a copy of it starts afresh."""

    def why_excluded(self, block: nn.Module) -> Outcome:
        return Reason.EXCLUDED(s.excluded) if (s := state_of(block)) and s.excluded else None

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("replay",)


RESTORERS["replay"] = PatchedStack
