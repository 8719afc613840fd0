"""Following the Python of a block's run, so that its snapshot covers the globals that it names."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from normswap.blocks import tracing
from normswap.blocks.generators import HostGenerators
from normswap.blocks.snapshot import Snapshot
from normswap.integrations import output_capturing


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Follower:
    """It sees nothing unless tracing is available.

    Attributes:
        snapshot: covers the globals of each function from just before it first ran.
        has_drawn: a run drew from Python's or NumPy's generator.
    """

    def __init__(self) -> None:
        self.snapshot, self.has_drawn = Snapshot(), False
        self.snapshot.ignore(output_capturing.collector())
        self._codes: dict[int, CodeType] = {}

    @contextlib.contextmanager
    def following(self, rewinds: bool = False) -> Iterator[None]:
        """With `rewinds`, the host's generators end up where they were."""
        generators, known = HostGenerators(), len(self._codes)
        try:
            # A collection runs other libraries' finalisers, and could destroy a graph in a capture.
            with no_collections(), tracing.calls_to(self._on_event):
                yield
        finally:
            if len(self._codes) > known:
                self._seal()
            if self.snapshot.may_draw and generators.have_moved():
                self.has_drawn = True
                if rewinds:
                    generators.restore()

    def _on_event(self, frame: FrameType, event: str, function: Any) -> bool:
        if event == "call" and id(frame.f_code) not in self._codes:
            self._meet(frame.f_code, frame.f_globals)
        return False

    def _meet(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._codes[id(code)] = code
        self.snapshot.add_code(code, namespace)

    def _seal(self) -> None:
        self.snapshot.seal()
