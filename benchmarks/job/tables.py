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
RIVALS = ("Liger", "compiled", "Unsloth")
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


def headline(rows: Sequence[Row]) -> Table:
    """Real tokens a second: of stock, of the fastest of `RIVALS` by name, and of normswap."""

    def cell(peers: Peers, peer: str) -> str:
        return f"{_tokens_a_second(peers[peer])}{caveat(peers, peer)}"

    def best(peers: Peers) -> str:
        tried = [peer for peer in RIVALS if peer in peers]
        if not (ran := [peer for peer in tried if _was_timed(peers, peer)]):
            return FAILED if tried else ""
        peer = min(ran, key=lambda name: peers[name]["milliseconds"] / peers[name]["tokens"])
        return f"{cell(peers, peer)} ({peer})"

    lines = [
        [job, _text(peers, "stock", cell), best(peers), _text(peers, "normswap", cell)]
        for job, peers in by_job(rows).items()
    ]
    return ["job", "stock", "best peer", "normswap"], lines


def summary(rows: Sequence[Row]) -> Table:
    """The multiple of stock's speed, and the peak GiB above the weights."""

    def cell(peers: Peers, peer: str) -> str:
        multiple = speed(peers, peer)
        ratio = f"{multiple.ratio:.2f}" if multiple else "?"
        return f"{ratio}{caveat(peers, peer)} ({used_gib(peers[peer]):.1f})"

    return _table(rows, cell)


def used_gib(row: Row) -> float:
    """At the peak, above the weights."""
    return row["peak_gib"] - row["weights_gib"]


def both_timed(rows: Sequence[Row], peer: str, other: str) -> list[tuple[Row, Row]]:
    """The two peers' rows, on each job that both have run."""
    return [
        (peers[peer], peers[other])
        for peers in by_job(rows).values()
        if _was_timed(peers, peer) and _was_timed(peers, other)
    ]


def times(rows: Sequence[Row]) -> Table:
    """Wall / GPU ms, and the floor."""

    def cell(peers: Peers, peer: str) -> str:
        found = [peers[peer].get(key) for key in ("milliseconds", "gpu_milliseconds")]
        return " / ".join(f"{time:.0f}" for time in found if time) + caveat(peers, peer)

    header, lines = _table(rows, cell)
    for line, peers in zip(lines, by_job(rows).values(), strict=True):
        floors = [f"{row['floor_milliseconds']:.0f}" for row in peers.values() if "tokens" in row]
        line.append(floors[0] if floors else "")
    return [*header, "floor"], lines


def throughput(rows: Sequence[Row]) -> Table:
    """Real tokens a second, and the multiple of stock's speed."""

    def cell(peers: Peers, peer: str) -> str:
        multiple = peer != "stock" and speed(peers, peer)
        return _tokens_a_second(peers[peer]) + (f" ({multiple})" if multiple else "")

    return _table(rows, cell)


def memory(rows: Sequence[Row]) -> Table:
    """Peak used / reserved GiB above the weights, and how much of both is the graphs' pool."""

    def cell(peers: Peers, peer: str) -> str:
        row = peers[peer]
        text = f"{used_gib(row):.2f} / {row['reserved_gib'] - row['weights_gib']:.2f}"
        return f"{text} ({row['pool_gib']:.2f})" if row["pool_gib"] else text

    return _table(rows, cell)


def warm_ups(rows: Sequence[Row]) -> Table:
    """Seconds on two layers, and then on the whole model."""
    return _table(
        rows, lambda peers, p: "{rehearsal_seconds:.0f} + {warm_up_seconds:.0f}".format(**peers[p])
    )


def from_start(rows: Sequence[Row]) -> Table:
    """Seconds for all steps, its speed against stock's and its own late one, and the pool."""

    def cell(peers: Peers, peer: str) -> str:
        row, multiple = peers[peer], peer != "stock" and speed(peers, peer)
        text = f"{row['seconds']:.1f} s for {STEPS_A_TURN * len(row['turn_milliseconds'])} steps"
        text += (f" ({multiple.ratio:.2f})" if multiple else "") + caveat(peers, peer)
        if peer != "stock":
            turns = row["turn_milliseconds"]
            kept = statistics.fmean(turns[len(turns) // 2 :]) / statistics.fmean(turns)
            text += f", at {kept:.0%} of its second half's speed"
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


def largest_gap(rows: Sequence[Row], judged: Sequence[str] = PUBLISHED) -> str:
    """A sentence on how far the losses of these peers lie from stock's, if any were compared."""
    gaps = [
        agreement.gaps(row, peers["stock"])
        for peers in by_job(rows).values()
        for peer, row in peers.items()
        if peer in {*judged} - {"stock"} and "losses" in row and "losses" in peers.get("stock", {})
    ]
    largest = [
        f"{max(gap[name] for gap in gaps if name in gap):.2%} in {words}"
        for name, words in [("any loss", "a step's loss"), ("mean loss", "a noisy job's mean loss")]
        if any(name in gap for gap in gaps)
    ]
    return f"The largest gap to stock is {', and '.join(largest)}." if largest else ""


def notes(rows: Sequence[Row]) -> list[str]:
    """All that a reader must know to trust the times."""

    def caveats(peers: Peers, peer: str) -> str:
        return "; ".join(remarks(peers[peer], peers.get("stock", {})))

    jobs = by_job(rows)
    found = [gap] if (gap := largest_gap(rows)) else []
    found += failures(rows)
    found += [f"{CAVEAT} {note}" for note in _grouped(rows, caveats)]
    found += _grouped(rows, _shares)
    if mixed := [job for job, peers in jobs.items() if len({r["run"] for r in peers.values()}) > 1]:
        found.append(f"The figures come from more than one run ({_jobs(mixed, jobs)}).")
    found.append(f"CPU: {'; '.join(sorted({row['cpu'] for row in rows}))}.")
    return found + _versions(jobs.values())


def remarks(row: Row, stock: Row) -> list[str]:
    if "losses" not in row:
        return []
    found = agreement.faults(row, stock) if "losses" in stock else ["its losses are not checked"]
    if graphs := row["graphs_compiled_while_timed"]:
        found.append(f"its time includes compiling {graphs} graph{'s' * (graphs > 1)}")
    if row["warm_up_batches"] and (captures := row["graphs_captured_while_timed"]):
        turns = row["turn_milliseconds"]
        found.append(
            f"its time includes capturing {captures} CUDA graphs, and its slowest turn took "
            f"{max(turns):.0f} ms against a median of {statistics.median(turns):.0f}"
        )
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
        text += f" and {row['replay_share']:.0%} replayed"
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
    return [f"{text} ({_jobs(labels, jobs)})." for text, labels in groups.items()]


def _jobs(labels: Sequence[str], jobs: dict[str, Any]) -> str:
    return "every job" if len(labels) == len(jobs) > 1 else "; ".join(labels)


def _tokens_a_second(row: Row) -> str:
    return f"{round(1e3 * row['tokens'] / row['milliseconds'], -1):,.0f}"


def _was_timed(peers: Peers, peer: str) -> bool:
    return "milliseconds" in peers.get(peer, {})


def _text(peers: Peers, peer: str, cell: Callable[[Peers, str], str]) -> str:
    """`cell` is asked only about a peer that was timed. One that was not tried stays empty."""
    if peer not in peers:
        return ""
    return cell(peers, peer) if _was_timed(peers, peer) else FAILED


def _table(rows: Sequence[Row], cell: Callable[[Peers, str], str]) -> Table:
    header, jobs = columns(rows), by_job(rows)
    lines = [[job, *[_text(peers, peer, cell) for peer in header]] for job, peers in jobs.items()]
    return ["job", *header], lines
