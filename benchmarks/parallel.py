"""Compiling in many processes at once, and then timing in one at a time."""

from __future__ import annotations

import gc
import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Prepare = Callable[[Any], Callable[[], dict[str, Any]]]


def run(prepare: Prepare, jobs: Sequence[Any], workers: int = 16) -> Iterator[dict[str, Any]]:
    """`prepare(job)` compiles and returns a measurement, which later has the GPU to itself."""
    workers = min(workers, len(jobs), os.cpu_count() or 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context = multiprocessing.get_context("spawn")
    taken, results = context.Value("i", 0), context.Queue()
    shared = (prepare, jobs, taken, context.Barrier(workers), context.Lock(), results)
    processes = [context.Process(target=_work, args=shared) for _ in range(workers)]
    for process in processes:
        process.start()
    yield from filter(None, (results.get() for _ in jobs))
    for process in processes:
        process.terminate()


def _work(
    prepare: Prepare, jobs: Sequence[Any], taken: Any, barrier: Any, turn: Any, results: Any
) -> None:
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 256
    # Collecting garbage between jobs need not walk all that was imported.
    gc.freeze()
    ready = []
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(jobs):
            break
        ready.append(_attempt(prepare, jobs[index]))
    barrier.wait()
    with turn:
        for measure in ready:
            results.put(measure and _attempt(measure))
    # Tearing down a CUDA context would disturb whoever is timing.
    barrier.wait()


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """One job's failure leaves the others' results."""
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc()
        return None
    finally:
        gc.collect()
        torch.cuda.empty_cache()
