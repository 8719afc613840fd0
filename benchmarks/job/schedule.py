"""Running each peer on each job in a process of its own, with the machine to itself while timed.

The workers are forked from one process that has done the imports, and compile side by side, on two
layers. Then as many as fit into the GPU's memory build their models and warm up together. A job's
peers take turns at the timed steps while all others wait, so a drifting host hits them alike.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.job import worker as child
from benchmarks.job.jobs import OPTIONS, Job
from benchmarks.job.stages import Stage

Row = dict[str, Any]

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "PYTHONUNBUFFERED": "1",
    # Workers are killed, and so leave their semaphores behind.
    "PYTHONWARNINGS": "ignore:resource_tracker",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    # Asking whether there is a GPU then does not start CUDA, which would not survive a fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # The workers share the cores.
    "UNSLOTH_DATASET_NUM_PROC": "0",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "2",
}
_PRELOAD = [
    "benchmarks.job.measure",
    "benchmarks.job.in_lightning",
    "normswap.callback",
    *[f"transformers.models.{name}.modeling_{name}" for name in ("qwen3", "llama", "bert", "vit")],
]
_REHEARSAL_GIB = 5


class Settings(NamedTuple):
    """What holds for a whole run.

    Attributes:
        alone: the jobs' labels and peers that have the machine to themselves while they warm up.
        unsloth_path: goes first on the import path of Unsloth's workers alone.
    """

    logs: Path
    timeout: float
    alone: Sequence[tuple[str, str]] = ()
    unsloth_path: Path | None = None


class Worker:
    """`row` holds the figures so far, and "failure" if the worker was given up."""

    def __init__(self, job: Job, peer: str, settings: Settings, context: Any) -> None:
        self.job, self.peer, self.timeout = job, peer, settings.timeout
        self.gib, self.alone = job.gib_of(peer), (job.label, peer) in settings.alone
        self.row: Row = {"job": job.label, "peer": peer, "warmed_up_alone": self.alone}
        self.running: Stage | None = None
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        log = settings.logs / (re.sub(r"[^\w.]+", "_", f"{job.label} {peer}") + ".log")
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = (job, peer, theirs, log, self.folder.name, settings.unsloth_path)
            self.process = context.Process(target=child.main, args=arguments)
            self.process.start()

    @property
    def failed(self) -> bool:
        return "failure" in self.row

    def begin(self, stage: Stage) -> None:
        if self.failed or self.running:
            return
        self.limit = self.timeout / (1 if stage in (Stage.REHEARSED, Stage.WARM) else 5)
        self.running, self.deadline = stage, time.monotonic() + self.limit
        # If the worker has died, `poll` says so.
        with contextlib.suppress(OSError):
            self.connection.send(None)

    def poll(self) -> None:
        """Takes the result of the running stage if it has come, or gives up if it is overdue."""
        assert self.running
        try:
            if self.connection.poll():
                reached, content = self.connection.recv()
            elif time.monotonic() < self.deadline:
                return
            else:
                reached, content = None, f"no result in {self.limit:g} s"
        except (EOFError, OSError):
            _stop([self])
            reached, content = None, f"its process ended with status {self.process.exitcode}"
        if reached is self.running:
            self.row |= content
        else:
            self.row["failure"] = f"{content}, while {self.running.value}"
            _stop([self])
        self.running = None


def run(tasks: Sequence[tuple[Job, str]], settings: Settings) -> Iterator[Row]:
    """Yields a task's row when it has been timed, and again when it is complete or has failed."""
    workers: list[Worker] = []
    with mock.patch.dict(os.environ, _ENVIRONMENT | dict(os.environ)):
        try:
            _start(tasks, settings, workers)
            waiting = sorted(workers, key=lambda worker: _place(worker, tasks))
            while waiting:
                wave = next_wave(waiting, _free_gib(waiting))
                waiting = [worker for worker in waiting if worker not in wave]
                _warm_up(wave, waiting)
                yield from _time(wave)
                yield from _profile(wave)
                _stop(wave)
        finally:
            _stop(workers)


def _start(tasks: Sequence[tuple[Job, str]], settings: Settings, workers: list[Worker]) -> None:
    """Adds the workers, and has them rehearse. Unsloth's take longest, and are not waited for."""
    for job, peer in tasks:
        if peer == "Unsloth":
            workers.append(Worker(job, peer, settings, multiprocessing.get_context("spawn")))
            workers[-1].begin(Stage.REHEARSED)
    if others := [(job, peer) for job, peer in tasks if peer != "Unsloth"]:
        context = _forking_context()
        workers.extend(Worker(job, peer, settings, context) for job, peer in others)
        _advance(workers[-len(others) :], Stage.REHEARSED)


def _forking_context() -> Any:
    """Or one whose workers import for themselves, if a forked one could not use the GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    probe = context.Process(target=child.probe, args=["cuda" if _has_gpu() else "cpu"])
    with contextlib.suppress(EOFError, OSError):
        probe.start()
        probe.join(30)
        probe.kill()
    if probe.exitcode == 0:
        return context
    print("Forking failed, so each worker imports for itself.", file=sys.stderr, flush=True)
    return multiprocessing.get_context("spawn")


def _place(worker: Worker, tasks: Sequence[tuple[Job, str]]) -> tuple[int, bool, bool]:
    """By job. If one has to be split, normswap's variants stay together, and then stock."""
    job = [job for job, _ in tasks].index(worker.job)
    return job, worker.peer not in OPTIONS, worker.peer != "stock"


def next_wave(workers: Sequence[Worker], free_gib: float) -> list[Worker]:
    """All the peers of as many jobs as fit. If no job does, as many of the first one's as do."""
    wave: list[Worker] = []
    for peers in _by_job(workers):
        if sum(worker.gib for worker in wave + peers if not worker.failed) <= free_gib:
            wave += peers
    first = _by_job(workers)[0]
    fitting = sum(gib <= free_gib for gib in itertools.accumulate(each.gib for each in first))
    return wave or first[: max(1, fitting)]


def _warm_up(wave: Sequence[Worker], waiting: Sequence[Worker]) -> None:
    together = [worker for worker in wave if not worker.alone]
    for worker in together:
        worker.begin(Stage.WARM)
    # Those that were still rehearsing follow.
    _wait([worker for worker in wave if worker.running is Stage.REHEARSED])
    for worker in together:
        worker.begin(Stage.WARM)
    _wait([*wave, *waiting])
    for worker in wave:
        if worker.alone:
            _advance([worker], Stage.WARM)


def _time(wave: Sequence[Worker]) -> Iterator[Row]:
    for peers in _by_job(wave):
        for turn in range(peers[0].job.turns):
            # The card's clocks and the CPU's caches depend on what ran just before.
            first = turn % len(peers)
            for worker in peers[first:] + peers[:first]:
                _advance([worker], Stage.TURN)
        _advance(peers, Stage.TIMED)
        yield from (dict(worker.row) for worker in peers)


def _profile(wave: Sequence[Worker]) -> Iterator[Row]:
    """A kernel's time needs only the GPU to itself, so each reads its trace while the next runs."""
    timed = [worker for worker in wave if not (worker.failed or worker.job.from_start)]
    if not _has_gpu():
        return
    _advance(timed, Stage.ARMED)
    for worker in timed:
        _advance([worker], Stage.PROFILED)
        worker.begin(Stage.DONE)
    _wait(timed)
    yield from (dict(worker.row) for worker in timed)


def _advance(workers: Sequence[Worker], stage: Stage) -> None:
    """Takes them through `stage`, with no more of them running than there are cores."""
    for index, worker in enumerate(workers):
        _wait(workers[:index], leave=len(os.sched_getaffinity(0)) - 1)
        worker.begin(stage)
    _wait(workers)


def _wait(workers: Sequence[Worker], leave: int = 0) -> None:
    """Until no more than `leave` of them are running."""
    while len(running := [worker for worker in workers if worker.running]) > leave:
        seconds = min(worker.deadline for worker in running) - time.monotonic()
        multiprocessing.connection.wait([worker.connection for worker in running], max(seconds, 0))
        for worker in running:
            worker.poll()


def _stop(workers: Sequence[Worker]) -> None:
    """Ends them and the compilers that they started, which frees their GPU memory."""
    living = [worker for worker in workers if not worker.connection.closed]
    for worker in living:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.process.pid, signal.SIGKILL)
        # It may not have its own process group yet.
        worker.process.kill()
    for worker in living:
        worker.process.join()
        worker.connection.close()
        worker.folder.cleanup()


def _by_job(workers: Sequence[Worker]) -> list[list[Worker]]:
    return [list(peers) for _, peers in itertools.groupby(workers, lambda worker: worker.job)]


def _has_gpu() -> bool:
    return torch.cuda.is_available()


def _free_gib(waiting: Sequence[Worker]) -> float:
    free = torch.cuda.mem_get_info()[0] / 2**30 if _has_gpu() else float("inf")
    return free - _REHEARSAL_GIB * sum(bool(worker.running) for worker in waiting)
