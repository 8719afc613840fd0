"""The stored rows as the cells of the manual's tables, and as the notes beneath them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks.job import agreement
from benchmarks.job.jobs import JOBS, OPTIONS, PUBLISHED, STEPS_A_TURN
from normswap.replay.reasons import ReplayReason

Row = dict[str, Any]
Peers = dict[str, Row]
Table = tuple[list[str], list[list[str]]]
"""A header and the lines."""

FAILED = "did not run"
CAVEAT = "†"
EARLY_STEP = 100
_MISLED_BY_OTHERS = {f"replay: {reason}" for reason in (ReplayReason.NO_GAIN, ReplayReason.MEMORY)}
"""Replay times the GPU and reads its free memory, and other processes change both."""


class Speed(NamedTuple):
    """A multiple of another peer's speed, and its standard error over the timed stretches."""

    ratio: float
    error: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f} ± {self.error:.2f}"


def by_job(rows: Sequence[Row]) -> dict[str, Peers]:
    """In the order of the tables. A row that had other batches than stock's is left out."""
    found = {(row["job"], row["peer"]): row for row in rows}
    jobs = {}
    for job in JOBS:
        peers = {peer: found[job.label, peer] for peer in PUBLISHED if (job.label, peer) in found}
        if peers:
            plan = next(iter(peers.values()))["plan"]
            jobs[job.label] = {peer: row for peer, row in peers.items() if row["plan"] == plan}
    return jobs


def columns(rows: Sequence[Row]) -> list[str]:
    return [peer for peer in PUBLISHED if any(row["peer"] == peer for row in rows)]


def speed(peers: Peers, peer: str, other: str = "stock") -> Speed | None:
    """In wall time, if both have one. Pairing the stretches cancels their differing sizes."""
    own, theirs = (peers.get(name, {}).get("turn_milliseconds") for name in (peer, other))
    if not own or not theirs:
        return None
    ratio = sum(theirs) / sum(own)
    residuals = [one - ratio * mine for one, mine in zip(theirs, own, strict=True)]
    return Speed(ratio, statistics.stdev(residuals) / len(own) ** 0.5 / statistics.fmean(own))


def caveat(peers: Peers, peer: str) -> str:
    """The mark for a time that should not be read without its note."""
    return CAVEAT * bool(remarks(peers[peer], peers.get("stock", {})))


def wall_times(rows: Sequence[Row]) -> Table:
    return _table(rows, lambda peers, p: f"{peers[p]['milliseconds']:.0f}{caveat(peers, p)}")


def times(rows: Sequence[Row]) -> Table:
    """Wall / GPU ms, and the floor."""

    def cell(peers: Peers, peer: str) -> str:
        found = [peers[peer].get(key) for key in ("milliseconds", "gpu_milliseconds")]
        return " / ".join(f"{time:.0f}" for time in found if time)

    header, lines = _table(rows, cell)
    for line, peers in zip(lines, by_job(rows).values(), strict=True):
        floors = [f"{row['floor_milliseconds']:.0f}" for row in peers.values() if "tokens" in row]
        line.append(floors[0] if floors else "")
    return [*header, "floor"], lines


def throughput(rows: Sequence[Row]) -> Table:
    """Real tokens a second, and the multiple of stock's speed."""

    def cell(peers: Peers, peer: str) -> str:
        tokens = round(1e3 * peers[peer]["tokens"] / peers[peer]["milliseconds"], -1)
        multiple = peer != "stock" and speed(peers, peer)
        return f"{tokens:,.0f}" + (f" ({multiple})" if multiple else "")

    return _table(rows, cell)


def memory(rows: Sequence[Row]) -> Table:
    """Peak used / reserved GiB, above the weights. Both include the graphs' pool."""

    def cell(peers: Peers, peer: str) -> str:
        row = peers[peer]
        return " / ".join(
            f"{row[k] - row['weights_gib']:.2f}" for k in ("peak_gib", "reserved_gib")
        )

    return _table(rows, cell)


def warm_ups(rows: Sequence[Row]) -> Table:
    """Seconds on two layers, and then on the whole model."""
    return _table(
        rows, lambda peers, p: "{rehearsal_seconds:.0f} + {warm_up_seconds:.0f}".format(**peers[p])
    )


def from_start(rows: Sequence[Row]) -> Table:
    """Seconds for all steps, the multiple of stock's speed, and the pool early and at the end."""

    def cell(peers: Peers, peer: str) -> str:
        row, multiple = peers[peer], peer != "stock" and speed(peers, peer)
        text = f"{row['seconds']:.1f} s for {STEPS_A_TURN * len(row['turn_milliseconds'])} steps"
        text += (f" ({multiple.ratio:.2f})" if multiple else "") + caveat(peers, peer)
        sizes = [size for size in (pool_at(row, EARLY_STEP), row["pool_gib"]) if size is not None]
        pools = " / ".join(f"{size:.2f}" for size in sizes)
        return f"{text}, pool {pools} GiB" if any(sizes) else text

    return _table(rows, cell)


def pool_at(row: Row, step: int) -> float | None:
    """In GiB, if the job was timed from its start and got that far."""
    pools, turn = row.get("turn_pool_gib", []), step // STEPS_A_TURN
    return pools[turn - 1] if row.get("warm_up_batches") == 0 and turn <= len(pools) else None


def failures(rows: Sequence[Row]) -> list[str]:
    def cause(peers: Peers, peer: str) -> str:
        failure = peers[peer].get("failure", "").replace("`", "'")
        return failure and f"stopped by `{failure}`"

    return _grouped(rows, cause)


def notes(rows: Sequence[Row]) -> list[str]:
    """All that a reader must know to trust the times."""
    jobs = by_job(rows)
    gaps = [
        agreement.gaps(row, peers["stock"])
        for peers in jobs.values()
        for peer, row in peers.items()
        if peer != "stock" and "losses" in row and "losses" in peers.get("stock", {})
    ]
    largest = [
        f"{max(gap[name] for gap in gaps if name in gap):.2%} in {words}"
        for name, words in [("any loss", "a step's loss"), ("mean loss", "a noisy job's mean loss")]
        if any(name in gap for gap in gaps)
    ]
    found = [f"The largest gap to stock is {', and '.join(largest)}."] if largest else []
    found += failures(rows)
    found += _grouped(
        rows, lambda peers, peer: "; ".join(remarks(peers[peer], peers.get("stock", {})))
    )
    found += _grouped(rows, _shares)
    if mixed := [job for job, peers in jobs.items() if len({r["run"] for r in peers.values()}) > 1]:
        found.append(f"{_jobs(mixed, jobs)}: the figures come from more than one run.")
    found.append(f"CPU: {'; '.join(sorted({row['cpu'] for row in rows}))}.")
    return found + _versions(jobs.values())


def remarks(row: Row, stock: Row) -> list[str]:
    if "losses" not in row:
        return []
    found = agreement.faults(row, stock) if "losses" in stock else ["its losses are not checked"]
    if graphs := row["graphs_compiled_while_timed"]:
        found.append(f"its time includes compiling {graphs} graph{'s' * (graphs > 1)}")
    if not row["autocast"]:
        found.append("it ran without autocast")
    if row["padding_free"]:
        found.append("it joins a batch's sequences without padding")
    if _MISLED_BY_OTHERS & {*row.get("reasons", [])} and row["warm_up_batches"]:
        if not row["warmed_up_alone"]:
            found.append("it declined to replay while other processes shared the GPU")
    return found


def _shares(peers: Peers, peer: str) -> str:
    row = peers[peer]
    if "losses" not in row or peer not in OPTIONS or peer == "padded":
        return ""
    text = f"{row.get('unpad_share', 0):.0%} of the blocks were unpadded"
    if "replay_share" in row:
        text += f" and {row['replay_share']:.0%} replayed, from a pool of {row['pool_gib']:.2f} GiB"
    if row["warm_up_batches"] and (captures := row["graphs_captured_while_timed"]):
        text += f"; its time includes capturing {captures} CUDA graphs"
    return text


def _versions(jobs: Iterable[Peers]) -> list[str]:
    """The first peer's libraries, and for each other peer those that differ."""
    versions = {
        peer: [f"{key} {value}" for key, value in row["versions"].items()]
        for peers in jobs
        for peer, row in peers.items()
        if "versions" in row
    }
    if not versions:
        return []
    usual = next(iter(versions.values()))
    own = {name: [v for v in used if v not in usual] for name, used in versions.items()}
    others = [f"{name} with {', '.join(used)}" for name, used in own.items() if used]
    return [f"Libraries: {'; '.join([', '.join(usual), *others])}."]


def _grouped(rows: Sequence[Row], note: Callable[[Peers, str], str]) -> list[str]:
    """One line for all the jobs on which a peer has the same note."""
    jobs = by_job(rows)
    groups: dict[str, list[str]] = {}
    for job, peers in jobs.items():
        for peer in peers:
            if text := note(peers, peer):
                groups.setdefault(f"{peer}: {text}", []).append(job)
    return [f"{_jobs(labels, jobs)}, {text}." for text, labels in groups.items()]


def _jobs(labels: Sequence[str], jobs: dict[str, Any]) -> str:
    return "Every job" if len(labels) == len(jobs) > 1 else " and ".join(labels)


def _table(rows: Sequence[Row], cell: Callable[[Peers, str], str]) -> Table:
    """`cell` is asked only about peers that were timed. One that was not tried stays empty."""

    def text(peers: Peers, peer: str) -> str:
        if peer not in peers:
            return ""
        return cell(peers, peer) if "milliseconds" in peers[peer] else FAILED

    header = columns(rows)
    lines = [[job, *[text(peers, peer) for peer in header]] for job, peers in by_job(rows).items()]
    return ["job", *header], lines
