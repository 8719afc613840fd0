"""Building whole models in worker processes, with a cap on their memory and their time."""

from __future__ import annotations

import contextlib
import multiprocessing
import resource
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tqdm import tqdm

MEMORY_CAP = 8 * 2**30
SECONDS_PER_MODEL = 60


def judge_all(judge: Callable[[str], Any], names: Sequence[str], workers: int) -> dict[str, Any]:
    with multiprocessing.get_context("fork").Pool(workers, _limit, (), 4) as pool:
        verdicts = tqdm(pool.imap(judge, names, 16), total=len(names), disable=None)
        return dict(zip(names, verdicts, strict=True))


@contextlib.contextmanager
def time_limit(seconds: int = SECONDS_PER_MODEL) -> Iterator[None]:
    signal.alarm(seconds)
    try:
        yield
    except Exception as error:
        # Other code may catch the alarm's error, and raise one of its own.
        if not signal.alarm(0):
            raise TimeoutError from error
        raise
    finally:
        signal.alarm(0)


def _limit() -> None:
    def time_out(*_: object) -> None:
        raise TimeoutError

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGALRM, time_out)
