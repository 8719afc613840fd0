"""The end of `normswap run`, when its first process says what all of them have patched."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_NOTHING = (
    "nothing was patched by `normswap run`. The program gave no model with a norm that can be "
    "swapped to a Hugging Face or Lightning trainer, to Fabric or to accelerate; in a loop without "
    "them, call normswap.patch(model) and start it with python."
)


class Ending(NamedTuple):
    folder: str
    """Where each process leaves its models' reports."""
    first_process: int
    strict: bool
    with_tables: bool
    outer_folders: list[str]
    """Those of each `normswap run` whose program has started this one."""

    def leave(self, name: str, record: dict[str, object]) -> None:
        for folder in (self.folder, *self.outer_folders):
            # It is gone if this process has outlived the first, or is on another machine.
            with contextlib.suppress(FileNotFoundError):
                Path(folder, f"{os.getpid()}-{name}").write_text(json.dumps(record))

    def finish(self, has_started: bool = True, has_succeeded: bool = True) -> int:
        """Prints the reports, and returns the exit status of a program that has succeeded."""
        # The program's other processes come through here too, on this machine or another.
        if os.getpid() != self.first_process or not os.path.isdir(self.folder):
            return 0
        lines = _summaries(Path(self.folder), self.with_tables)
        shutil.rmtree(self.folder, ignore_errors=True)
        fails = self.strict and has_succeeded and not lines
        if fails or (has_started and os.environ.get("RANK", "0") == "0"):
            nothing = f"normswap: {'--strict, but' if fails else 'warning:'} {_NOTHING}"
            _say("\n".join(lines) or nothing)
        return int(fails)

    def finish_at_exit(self) -> None:
        """For when the program has replaced the first process by `exec`, as Axolotl does."""

        @atexit.register
        def finish() -> None:
            # Here `sys.exit` would be ignored, and `os._exit` would lose what open files hold.
            if self.finish():
                vars(sys)["normswap_failure"] = _Failure()


class _Failure:
    """Kept in `sys`, which Python clears after the program's modules and their files."""

    def __del__(self, leave: Callable[[int], object] = os._exit) -> None:
        leave(1)


def _say(text: str) -> None:
    """To standard error. The program may have replaced or closed any stream."""
    unusable = contextlib.suppress(AttributeError, OSError, ValueError)
    for stream in (sys.stdout, sys.stderr):
        with unusable:
            stream.flush()
    if sys.__stderr__:
        # A failed write would stay in Python's own buffer, and turn the exit status into 120.
        with unusable, open(sys.__stderr__.fileno(), "w", errors="replace", closefd=False) as own:
            print(text, file=own)


def _summaries(folder: Path, with_tables: bool) -> list[str]:
    """Each process has left a file for each of its models. Of several ranks, the first speaks."""
    records = []
    for path in folder.iterdir():
        # A process may have been killed as it wrote.
        with contextlib.suppress(ValueError):
            records.append((path.name.partition("-")[0], json.loads(path.read_text())))
    # A model that has not run may have been thrown away, as the first of `model_init` is.
    records = [(process, record) for process, record in records if record["has_run"]] or records
    first = min((record["rank"] for _, record in records), default=0)
    models: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for process, record in records:
        if record["rank"] == first:
            models[record["line"], f"\n{record['table']}" * with_tables][process] += 1
    counts = {texts: max(processes.values()) for texts, processes in sorted(models.items())}
    return [line + f" ({n} models)" * (n > 1) + table for (line, table), n in counts.items()]
