"""What a worker, which runs one peer on one job, tells the process that schedules it."""

from __future__ import annotations

import enum
from multiprocessing.connection import Connection
from typing import Any


class Stage(enum.Enum):
    """What a worker has finished, in order. The value says what it does until then."""

    REHEARSED = "importing and compiling on two layers"
    WARM = "building the model and warming up"
    TURN = "running the timed steps"
    TIMED = "collecting its figures"
    ARMED = "starting the profiler"
    PROFILED = "running the profiled steps"
    DONE = "reading the profile"


class Link:
    """The worker's end of the connection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def finish(self, stage: Stage, **figures: Any) -> None:
        """Returns when the next stage may begin."""
        self.connection.send((stage, figures))
        self.wait()

    def fail(self, reason: str) -> None:
        self.connection.send((None, reason))

    def wait(self) -> None:
        """Raises `EOFError` if the scheduler is gone."""
        self.connection.recv()
