"""The process of one peer on one job. Its argument is the descriptor of its connection."""

from __future__ import annotations

import importlib
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.job.stages import Link


def main() -> None:
    link = Link(Connection(int(sys.argv[1])))
    job, peer = link.connection.recv()
    try:
        if peer == "Unsloth":
            # It patches transformers, TRL and PEFT, and must be imported before them.
            importlib.import_module("unsloth")
        from benchmarks.job.measure import measure

        measure(job, peer, link, Path.cwd())
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        link.fail(" ".join(f"{type(error).__name__}: {error}".split())[:300])
    # Tearing down a CUDA context would disturb whoever is timing.
    link.wait()


if __name__ == "__main__":
    main()
