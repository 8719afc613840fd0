"""The lengths of the sequences in a job's micro-batches."""

from __future__ import annotations

import itertools
import math
import random
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.job.jobs import Job
from normswap.unpad.packing import bucket

Batch = list[int]
"""The length of each sequence. In DPO, those of a pair follow each other."""

_SIGMA = 0.6
_CANDIDATES = 2000
_LEAST_TURNS = 3
_LEAST_LEAD_IN = 4
"""Micro-batches. A peer may watch the first few before it plans or captures for any size."""
_SPARES = (0, 128, 256, 512)


class Plan(NamedTuple):
    warm_up: list[Batch]
    timed: list[Batch]
    profiled: list[Batch]

    @property
    def batches(self) -> list[Batch]:
        return self.warm_up + self.timed + self.profiled


def plan(job: Job) -> Plan:
    """A long job soon has met all its sizes, so the warm-up meets those of the timed batches.

    The exception is a job that is padded to no multiple: each timed batch has a new length.
    """
    draws = _draws(job)
    if job.from_start:
        return Plan([], list(itertools.islice(draws, job.turns * job.turn)), [])
    candidates = list(itertools.islice(draws, _CANDIDATES))
    timed: list[Batch] = []
    while len(timed) < job.turns * job.turn:
        batch = next(draws)
        if job.multiple > 1 or max(batch) not in map(max, timed):
            timed.append(batch)
    lengths = set(map(max, timed))
    others = [batch for batch in candidates if job.multiple > 1 or max(batch) not in lengths]

    lead_in = [others.pop() for _ in range(max(job.lead_in * job.accumulation, _LEAST_LEAD_IN))]
    rest = _cover(job, timed, others)
    while len(rest) % job.accumulation or len(lead_in + rest) < _LEAST_TURNS * job.turn:
        rest.append(others.pop())
    return Plan(lead_in + _largest_first(job, rest), timed, _typical_pair(job, timed))


def prompt_length(chosen: int, rejected: int) -> int:
    return min(chosen, rejected) // 2


def _draws(job: Job) -> Iterator[Batch]:
    draw = random.Random(0)
    count = job.batch_size * (2 if job.trainer == "DPO" else 1)
    while True:
        batch: Batch = []
        while len(batch) < count or sum(batch) < count * job.packed:
            length = round(draw.lognormvariate(math.log(job.median), _SIGMA))
            batch.append(min(max(length, job.shortest), job.longest))
        yield batch


def _padded_length(job: Job, batch: Batch) -> int:
    return job.packed or job.multiple * math.ceil(max(batch) / job.multiple)


def _sizes(job: Job, batch: Batch) -> set[tuple[str, int]]:
    """What a peer may plan or capture for: the padded length, and each bucket of the tokens."""
    padded = len(batch) * _padded_length(job, batch)
    sizes = {(f"tokens, {spare} apart", bucket(sum(batch), spare, padded)) for spare in _SPARES}
    return sizes | {("length", _padded_length(job, batch))} if job.multiple > 1 else sizes


def _cover(job: Job, timed: list[Batch], others: list[Batch]) -> list[Batch]:
    """A few of `others` that have every size of `timed`."""
    missing = set().union(*[_sizes(job, batch) for batch in timed])
    offers, cover = [(_sizes(job, batch), batch) for batch in others], []
    while True:
        sizes, batch = max(offers, key=lambda offer: len(offer[0] & missing))
        if not sizes & missing:
            return cover
        missing -= sizes
        cover.append(batch)


def _largest_first(job: Job, batches: list[Batch]) -> list[Batch]:
    """Then the rest can reuse its memory. It has the most tokens, and the next the longest rows."""
    by_tokens = sorted(batches, key=sum, reverse=True)
    return by_tokens[:1] + sorted(by_tokens[1:], key=lambda batch: -_padded_length(job, batch))


def _typical_pair(job: Job, timed: list[Batch]) -> list[Batch]:
    """The two batches whose real and padded tokens come closest to the means of all."""

    def means(batches: list[Batch]) -> tuple[float, float]:
        padded = [_padded_length(job, batch) for batch in batches]
        return statistics.fmean(map(sum, batches)), statistics.fmean(padded)

    def distance(pair: list[Batch]) -> float:
        return max(abs(own / mean - 1) for own, mean in zip(means(pair), usual, strict=True))

    usual = means(timed)
    return min(map(list, itertools.combinations(timed, 2)), key=distance)
