"""Running each peer on each job in a process of its own, with the GPU to itself while timed.

All workers import and compile at once, on two layers. Then as many as fit into the GPU's memory
build their models and warm up together, and are timed one after another while the rest wait.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.job.jobs import Job
from benchmarks.job.stages import Stage

Row = dict[str, Any]

_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    # The workers share the cores.
    "UNSLOTH_DATASET_NUM_PROC": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "2",
}


class Settings(NamedTuple):
    """`unsloth_path` goes first on the import path of Unsloth's workers alone."""

    logs: Path
    start_timeout: float
    timeout: float
    unsloth_path: Path | None = None


class Worker:
    """`row` holds the figures so far, and "failure" if the worker was given up."""

    def __init__(self, job: Job, peer: str, settings: Settings) -> None:
        self.job, self.row = job, {"job": job.label, "peer": peer}
        self.log = settings.logs / ("_".join([*job.label.replace(",", "").split(), peer]) + ".log")
        # Unsloth writes its generated code to the working directory.
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.connection, theirs = multiprocessing.Pipe()
        first = [settings.unsloth_path] if peer == "Unsloth" and settings.unsloth_path else []
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = os.pathsep.join(map(os.path.abspath, [*first, _ROOT, *inherited]))
        with self.log.open("w") as log, theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.job.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.folder.name,
                env={**_ENVIRONMENT, **os.environ, "PYTHONPATH": path},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.connection.send((job, peer))

    @property
    def failed(self) -> bool:
        return "failure" in self.row

    def proceed(self) -> None:
        # If the worker has died, the next `reach` says so.
        with contextlib.suppress(OSError):
            self.connection.send(None)

    def reach(self, stage: Stage, timeout: float, since: float) -> None:
        """Waits until the worker has finished `stage`, or else gives it up."""
        try:
            if self.connection.poll(max(0, since + timeout - time.monotonic())):
                reached, content = self.connection.recv()
            else:
                reached, content = None, f"no result in {timeout:g} s"
        except (EOFError, OSError):
            self.stop()
            reached, content = None, f"its process ended with status {self.process.returncode}"
        if reached is stage:
            self.row |= content
        else:
            self.row["failure"] = f"{content}, while {stage.value}"
            self.stop()

    def stop(self) -> None:
        """Ends the worker and the compilers that it started, which frees its GPU memory."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.connection.close()
        self.folder.cleanup()


def run(tasks: Sequence[tuple[Job, str]], settings: Settings) -> Iterator[Row]:
    """Yields a task's row when it has been timed, and again when it is complete or has failed."""
    with contextlib.ExitStack() as stack:
        workers = []
        for job, peer in tasks:
            workers.append(Worker(job, peer, settings))
            stack.callback(workers[-1].stop)
        yield from _advance(workers, Stage.REHEARSED, settings.start_timeout)
        for wave in waves([worker for worker in workers if not worker.failed], _free_gib()):
            # Replay times the GPU while it warms up, and would find it busy with the others.
            alone = [worker for worker in wave if worker.row["peer"] == "replay"]
            for group in [[w for w in wave if w not in alone], *[[w] for w in alone]]:
                for worker in group:
                    worker.proceed()
                yield from _advance(group, Stage.WARM, settings.timeout)
            for worker in wave:
                worker.proceed()
                yield from _advance([worker], Stage.TIMED, settings.timeout)
                yield from _advance([worker], Stage.PROFILED, settings.timeout)
            # Each has been reading its profile on one core, while the next was timed.
            yield from _advance(wave, Stage.DONE, settings.timeout)
            for worker in wave:
                worker.stop()


def _advance(workers: Sequence[Worker], stage: Stage, timeout: float) -> Iterator[Row]:
    since = time.monotonic()
    for worker in workers:
        if not worker.failed:
            worker.reach(stage, timeout, since)
            if worker.failed or stage in (Stage.TIMED, Stage.DONE):
                yield dict(worker.row)


def waves(workers: Sequence[Worker], free_gib: float) -> list[list[Worker]]:
    """`workers` in order, in groups that fit. One that does not fit at all is tried alone."""
    groups: list[list[Worker]] = []
    for worker in workers:
        if not groups or sum(one.job.gib for one in [*groups[-1], worker]) > free_gib:
            groups.append([])
        groups[-1].append(worker)
    return groups


def _free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else float("inf")
