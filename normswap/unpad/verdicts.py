"""What has been verified of one block, for as long as the block stays as it was."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from operator import is_
from typing import Any

from torch import Tensor, nn

from normswap.blocks import tracing
from normswap.blocks.find import hooked_part
from normswap.blocks.following import Follower
from normswap.patched.state import unreported
from normswap.reasons import Fallback, Outcome, Unsupported
from normswap.torch_internals import (
    children_of,
    foreign_hooks,
    hook_tables,
    local_shard,
    parameters_of,
)
from normswap.unpad.call import Call, Forward
from normswap.unpad.conventions import Style
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.trial import Trial
from normswap.unpad.verification import verify

_STATES = 4
"""Kept at once. A trainer switches adapters and checkpointing off and on in each step."""
_CHANGES, _CALLS_PER_CHANGE = 8, 64
"""How often a block may be found in a new state: at any time, and then as the job goes on."""


class _State(Follower):
    """The verdicts on a block with certain attributes, hooks and children.

    A verdict never changes, so a batch that runs twice is treated alike both times.

    Attributes:
        styles: for each signature that passed, its style and the most tokens that it was shown for.
        refusals: by the mask's rank. They cover whatever has not passed before.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        hooks = [hook for module in block.modules() for hook in foreign_hooks(module)]
        self.snapshot.ignore(*hook_tables(block), *hooks)
        self.snapshot.add(block)
        for forward in {inspect.unwrap(type(module).forward) for module in block.modules()}:
            if inspect.isfunction(forward):
                self.snapshot.add_code(forward.__code__, forward.__globals__)
        self.snapshot.seal()
        tables: list[Any] = [of(m) for m in block.modules() for of in (parameters_of, children_of)]
        self._tables = [table for table in tables for _ in table]
        self._names = [name for table in tables for name in table]
        self._members = self._members_now()
        self.styles: dict[tuple[int, Hashable], tuple[Style, int]] = {}
        reason = why_hooked(block) or self.why_unwatchable()
        reason = reason or (UnpadReason.RANDOM if self.snapshot.may_draw else None)
        self.refusals: dict[int, Fallback] = dict.fromkeys((0, 2, 4), reason) if reason else {}

    def _members_now(self) -> list[object]:
        return list(map(dict.get, self._tables, self._names))

    def is_outdated(self) -> bool:
        """It holds a weight or a child that has been replaced, other than by its own shard."""
        now = self._members_now()
        return not all(map(is_, now, self._members)) and not any(map(_is_sharded, now))

    def undo_changes(self) -> bool:
        """After an experiment. Returns whether it changed more than the order of the weights.

        A parametrisation that is removed again, as PEFT's is, leaves its weight last.
        """
        if self.snapshot.holds():
            return False
        for table, name in zip(self._tables, self._names, strict=True):
            if name in table:
                table[name] = table.pop(name)
        has_changed = not self.snapshot.holds()
        self.snapshot.restore()
        return has_changed

    def why_unwatchable(self) -> Outcome:
        if self.snapshot.has_generator or self.has_drawn:
            return UnpadReason.RANDOM
        return UnpadReason.TOO_MUCH_STATE(what) if (what := self.snapshot.unwatched) else None

    def style_for(self, block: nn.Module, forward: Forward, call: Call, tokens: int) -> Style:
        key, (rows, length) = (call.mask_rank, call.signature()), call.shape
        style, size = self.styles.get(key, (None, 0))
        if style and max(tokens, length) <= size:
            return style
        if reason := self.refusals.get(call.mask_rank):
            raise Unsupported(reason)
        size = 1 << (max(tokens, rows * length) - 1).bit_length()
        if not tracing.is_available():
            raise Unsupported(UnpadReason.UNFOLLOWED)
        with unreported(block), self.following(rewinds=True):
            verdict = verify(forward, call, size)
        verdict = self.why_unwatchable() or verdict
        if self.undo_changes():
            verdict = UnpadReason.CHANGES_STATE
        if not isinstance(verdict, Style):
            self.refusals[call.mask_rank] = verdict
            raise Unsupported(verdict)
        self.styles[key] = verdict, size
        return verdict


def why_hooked(block: nn.Module) -> Outcome:
    """Such a block may not be run for an experiment."""
    return UnpadReason.HOOKED(part) if (part := hooked_part(block)) else None


def _is_sharded(member: object) -> bool:
    return isinstance(member, Tensor) and local_shard(member) is not member


class Verdicts:
    """`has_new_state` says that the block has changed since its latest trial, which is now void."""

    def __init__(self, block: nn.Module) -> None:
        self._block, self._states = block, list[_State]()
        self._credit: float = _CHANGES
        self.has_new_state = False

    @property
    def has_passed(self) -> bool:
        return any(state.styles for state in self._states)

    def drop_outdated(self) -> None:
        """They would keep replaced weights alive."""
        self._states = [state for state in self._states if not state.is_outdated()]

    def ignores_padding(self, trial: Trial) -> bool:
        """Whether the block is shown to. One that changes any state may keep statistics of it."""
        state, self.has_new_state = _State(self._block), False
        if state.why_unwatchable():
            return False
        try:
            with unreported(self._block), state.following(rewinds=True):
                passes = trial.passes()
        except Exception:
            passes = False
        finally:
            has_changed = state.undo_changes()
        return passes and not has_changed

    def raise_if_refused(self, call: Call) -> None:
        """A shortcut, which saves reading the mask of a block that cannot be unpadded."""
        for state in self._states[:1]:
            if (reason := state.refusals.get(call.mask_rank)) and not state.styles:
                if state.snapshot.holds():
                    raise Unsupported(reason)

    def style_for(self, forward: Forward, call: Call, tokens: int) -> Style:
        """Verifies the block if it has to. Raises `Unsupported` if it is to run padded."""
        if self._credit < 0:
            raise Unsupported(UnpadReason.KEEPS_CHANGING)
        state = next((each for each in self._states if each.snapshot.holds()), None)
        self._credit = min(self._credit + 1 / _CALLS_PER_CHANGE, _CHANGES) - (state is None)
        if self._credit < 0:
            self._states = []
            raise Unsupported(UnpadReason.KEEPS_CHANGING)
        if state is None:
            self.drop_outdated()
            state, self.has_new_state = _State(self._block), True
        self._states = [state, *[each for each in self._states if each is not state]][:_STATES]
        return state.style_for(self._block, forward, call, tokens)
