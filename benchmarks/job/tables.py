"""The stored rows as the cells of the manual's tables, and as the notes beneath them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.job import agreement
from benchmarks.job.jobs import EXTRA_PEERS, JOBS, PEERS

Row = dict[str, Any]
Table = tuple[list[str], list[list[str]]]
"""A header and the lines."""


def times(rows: Sequence[Row]) -> Table:
    """Wall / GPU ms. The floor is stock's: a peer's fused kernels do more than matmuls."""

    def cell(row: Row) -> str:
        found = [row[key] for key in ("milliseconds", "gpu_milliseconds") if key in row]
        return " / ".join(f"{time:.0f}" for time in found) or "did not run"

    header, lines = _table(rows, cell)
    for line, peers in zip(lines, _by_job(rows).values(), strict=True):
        floor = peers.get("stock", {}).get("floor_milliseconds")
        line.append(f"{floor:.0f}" if floor else "")
    return [*header, "floor"], lines


def memory(rows: Sequence[Row]) -> Table:
    """Peak allocated / reserved GiB, above the weights."""

    def cell(row: Row) -> str:
        found = [row[key] for key in ("peak_gib", "reserved_gib") if key in row]
        return " / ".join(f"{size - row['weights_gib']:.2f}" for size in found)

    return _table(rows, cell)


def notes(rows: Sequence[Row], names: dict[str, str]) -> list[str]:
    """All that a reader must know to trust the times. `names` renames peers."""
    found, gaps, peers_by_versions = [], [], {}
    for job, peers in _by_job(rows).items():
        stock = peers.get("stock", {})
        if len({row["run"] for row in peers.values()}) > 1:
            found.append(f"{job}: the figures come from more than one run.")
        for peer, row in peers.items():
            name, remarks = names.get(peer, peer), []
            if "failure" in row:
                remarks.append(f"stopped by `{row['failure']}`")
            if "losses" in row:
                remarks += _remarks(row, stock)
                versions = ", ".join(f"{key} {value}" for key, value in row["versions"].items())
                peers_by_versions.setdefault(versions, {})[name] = None
                if peer != "stock" and "losses" in stock:
                    gaps.append(agreement.gaps(row, stock)["any loss"])
            if remarks:
                found.append(f"{job}, {name}: {'; '.join(remarks)}.")
    if gaps:
        found.insert(0, f"The largest gap between a step's loss and stock's is {max(gaps):.2%}.")
    return found + [f"{', '.join(who)}: {what}." for what, who in peers_by_versions.items()]


def _remarks(row: Row, stock: Row) -> list[str]:
    found = agreement.faults(row, stock) if "losses" in stock else ["its losses are not checked"]
    if graphs := row["graphs_compiled_while_timed"]:
        found.append(f"its time includes compiling {graphs} graph{'s' * (graphs > 1)}")
    if not row["autocast"]:
        found.append("it ran without autocast")
    if row["padding_free"]:
        found.append("it joins a batch's sequences without padding")
    return found


def _by_job(rows: Sequence[Row]) -> dict[str, dict[str, Row]]:
    jobs = {job.label: {r["peer"]: r for r in rows if r["job"] == job.label} for job in JOBS}
    return {label: peers for label, peers in jobs.items() if peers}


def _table(rows: Sequence[Row], cell: Callable[[Row], str]) -> Table:
    columns = [peer for peer in PEERS + EXTRA_PEERS if any(row["peer"] == peer for row in rows)]
    lines = [
        [job, *[cell(peers[peer]) if peer in peers else "" for peer in columns]]
        for job, peers in _by_job(rows).items()
    ]
    return ["job", *columns], lines
