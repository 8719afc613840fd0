"""The process of one peer on one job. This imports no library, because Unsloth must be first."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.job.jobs import Job
from benchmarks.job.stages import Link


def main(
    job: Job, peer: str, connection: Connection, log: Path, folder: str, unsloth_path: Path | None
) -> None:
    # The scheduler ends the whole process group, with the compilers in it.
    os.setsid()
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    # Unsloth writes its generated code to the working directory.
    os.chdir(folder)
    link = Link(connection)
    link.wait()
    try:
        if peer == "Unsloth":
            sys.path[:0] = [str(unsloth_path)] if unsloth_path else []
            # It patches transformers, TRL and PEFT, and must be imported before them.
            importlib.import_module("unsloth")
        from benchmarks.job.measure import measure

        measure(job, peer, link, Path(folder))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        link.fail(" ".join(f"{type(error).__name__}: {error}".split())[:300])


def probe(device: str) -> None:
    """Fails if the imports before the fork have started CUDA, which a child then cannot use."""
    import torch

    torch.ones(1, device=device).item()
    sys.exit(device == "cuda" and not torch.cuda.is_available())
