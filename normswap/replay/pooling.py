"""When the pool of one module's blocks is made, enlarged and freed, and who may capture in it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from normswap.blocks.arguments import Bucketed
from normswap.reasons import Outcome, Unsupported
from normswap.replay import capture, interruptions
from normswap.replay.call import BlockCall
from normswap.replay.graphs import Arena, Graphs, Tape
from normswap.replay.memory import Budget
from normswap.replay.reasons import ReplayReason

if TYPE_CHECKING:
    from normswap.replay.runner import Runner

_IDLE_PASSES = 64
"""In training without a replay, after which the pool is freed."""
_WITHOUT_GRADIENTS = 1 / 16
"""What such a pass counts for. Some jobs generate hundreds of tokens before each step."""
_HEADROOM = 1.5
"""How many times the batch that has outgrown one pool the next is made for."""
_CAPTURES_PER_MISS, _PASSES_PER_MISS = 4, 32
"""A larger batch runs as usual, until such misses are frequent and cost as much as a new pool."""


class Pooling:
    """The pool that the blocks share.

    Attributes:
        passes: how many there have been in training.
        idle: how many since the latest replay or capture.
        is_unchecked: this pass's batch has not yet been held against the memory.
    """

    def __init__(self) -> None:
        self.passes, self.idle, self.is_unchecked = 0, 0.0, False
        self._arena: Arena | None = None
        self._tape: Tape | None = None
        self._runners: list[Runner] = []
        self._owner: Callable[[], Any] = lambda: None
        self._budget = Budget()
        self._refusal: Outcome = None

    @property
    def is_open(self) -> bool:
        return self._arena is not None

    def begin_pass(self, owner: nn.Module, runners: list[Runner], is_training: bool) -> None:
        self._owner, self._runners = weakref.ref(owner), runners
        self.is_unchecked, self._refusal = True, None
        self.passes += is_training
        self.idle += 1 if is_training else _WITHOUT_GRADIENTS

    def end_pass(self) -> None:
        if self._tape:
            self._tape.held.clear()
        self._tape = None
        if self._arena and self.idle > _IDLE_PASSES:
            self.release()
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if self._tape is None and not any(runner.graphs for runner in self._runners):
            self.close()

    def close(self) -> None:
        """Frees the pool, once no backward needs it."""
        if self._arena is not None:
            for runner in self._runners:
                runner.graphs = {}
            self._arena = self._tape = None
            capture.Pool.release_closed()

    def release(self) -> None:
        """Also lets go of the weights, which may be replaced or freed next."""
        for runner in self._runners:
            runner.forget()
        self.close()

    def check_memory(self, x: Tensor, bucket: Bucketed | None) -> None:
        """The largest batch so far may need the pool's memory."""
        self.is_unchecked, elements = False, int(x.numel() * (bucket.padded_ratio if bucket else 1))
        if self._budget.begin_pass(x.device, elements, self.is_open) and self._arena:
            if not self._budget.has_room(x.device, self._owner()):
                self.close()

    def admits(self, graphs: Graphs) -> bool:
        """Whether replaying these would overwrite no activations that a backward waits for."""
        pool = graphs.arena.pool
        is_current = graphs.arena is self._arena and pool.serves(pool.device)
        return is_current and not self._in_the_way(graphs.tape, graphs.position)

    def _in_the_way(self, tape: Tape, position: int) -> list[Any]:
        if self._arena is None or self._arena.is_free_for(tape, position):
            return []
        return [each for each in self._arena.in_the_way_of(tape, position) if each.is_awaited]

    def room_for(self, call: BlockCall) -> tuple[Arena, Tape]:
        """Where the call can be captured now. Raises `Unsupported` if it cannot."""
        tape = self._tape or Tape()
        if in_the_way := self._in_the_way(tape, tape.length):
            if in_the_way[0].age == self.passes:
                # This block is missing from their tape. The next pass captures all of them anew.
                for runner in self._runners:
                    kept = runner.graphs.items()
                    runner.graphs = {k: g for k, g in kept if g.tape is not in_the_way[0].tape}
            raise Unsupported(ReplayReason.PENDING)
        if self._tape is None and self._refusal is None:
            if thread := interruptions.thread_using_torch():
                self._refusal = ReplayReason.OTHER_THREAD(thread)
            elif not self._budget.has_room(call.device, self._owner()):
                self._refusal = ReplayReason.MEMORY
        if self._refusal:
            raise Unsupported(self._refusal)
        if self._arena and not self._arena.pool.serves(call.device):
            self.close()
        if self._arena and self._tape is None and call.tensors[0].nbytes > self._arena.size:
            self._arena = self._enlarged(call)
        self._arena = self._arena or Arena(call.device, self.passes)
        self._tape = self._tape or Tape()
        self.idle = 0
        return self._arena, self._tape

    def _enlarged(self, call: BlockCall) -> Arena:
        """A larger call would fit none of the pool's free blocks, which would stay for nothing."""
        assert self._arena
        self._arena.misses += 1
        misses, age = self._arena.misses, self.passes - self._arena.birth
        shapes = max(len(runner.graphs) for runner in self._runners)
        if misses * _CAPTURES_PER_MISS < shapes or misses * _PASSES_PER_MISS < age:
            self._refusal = ReplayReason.NEW_SHAPE
            raise Unsupported(self._refusal)
        # Up to the padded batch, for which the budget has found room.
        ratio = call.bucket.padded_ratio if call.bucket else 1
        size = int(call.tensors[0].nbytes * min(max(ratio, 1), _HEADROOM))
        reserve = self._arena.pool.reserved() * size // (self._arena.size or size)
        self.close()
        arena = Arena(call.device, self.passes, size)
        if size > call.tensors[0].nbytes:
            arena.pool.reserve(reserve)
        return arena
