"""The end of `normswap run`, when its first process says what all of them have patched."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import shutil
import sys
from collections import Counter, defaultdict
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
            sys.stdout.flush()
            print("\n".join(lines) or nothing, file=sys.stderr, flush=True)
        return int(fails)

    def finish_at_exit(self) -> None:
        """For when the program has replaced the first process by `exec`, as Axolotl does."""

        @atexit.register
        def finish() -> None:
            # Here `sys.exit` would be ignored. The program's own handlers have run by now.
            if status := self.finish():
                os._exit(status)


def _summaries(folder: Path, with_tables: bool) -> list[str]:
    """Each process has left a file for each of its models. Of several ranks, the first speaks."""
    records = []
    for path in folder.iterdir():
        # A process may have been killed as it wrote.
        with contextlib.suppress(ValueError):
            records.append((path.name.partition("-")[0], json.loads(path.read_text())))
    first = min((record["rank"] for _, record in records), default=0)
    models: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for process, record in records:
        if record["rank"] == first:
            models[record["line"], f"\n{record['table']}" * with_tables][process] += 1
    counts = {texts: max(processes.values()) for texts, processes in sorted(models.items())}
    return [line + f" ({n} models)" * (n > 1) + table for (line, table), n in counts.items()]
