"""Whole finetuning jobs in TRL and Lightning, beside the peers, in ms a micro-batch.

Exits with 1 if a peer did not run, or if its losses disagree with stock's.
"""

from __future__ import annotations

import argparse
import datetime
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import baseline, store
from benchmarks.job import agreement, schedule, tables
from benchmarks.job.jobs import JOBS, PEERS, STEPS_A_TURN
from benchmarks.job.schedule import Row

_FIGURES = {
    "milliseconds": "wall {} ms",
    "gpu_milliseconds": "GPU {}",
    "floor_milliseconds": "floor {}",
    "rehearsal_seconds": "rehearsal {} s",
    "warm_up_seconds": "warm-up {} s",
    "unpad_share": "{:.0%} unpadded",
    "replay_share": "{:.0%} replayed",
    "last_replay_share": "{:.0%} in the last pass",
    "pool_gib": "pool {:.2f} GiB",
    "graphs_captured_while_timed": "{} captures while timed",
    "failure": "FAILED: {}",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.job", description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="a pattern for the jobs, such as '1.7B|Lightning'")
    add(
        "--peers",
        nargs="+",
        default=["stock", "padded", "normswap"],
        help=f"of {', '.join(PEERS)}; 'Unsloth=QLoRA' runs a peer on the jobs that match",
    )
    add("--turns", type=int, default=8, help="timed stretches, of 2 micro-batches; 5 in Lightning")
    add("--lead-in", type=int, default=2, help="steps on random batches that begin the warm-up")
    add(
        "--alone", nargs="*", help="warm up these peers, or all, one at a time; named as in --peers"
    )
    add(
        "--from-start",
        type=int,
        nargs="?",
        const=300,
        metavar="STEPS",
        help="time all the steps of one job, 300 by default, with no warm-up",
    )
    add("--unsloth-path", type=Path, help="a folder of packages for Unsloth's processes alone")
    add("--timeout", type=float, default=200, help="seconds to warm up; a fifth of it for a turn")
    add("--logs", type=Path, help="a folder for each process's output")
    add("--tiny", action="store_true", help="debug with tiny models, on a CPU too; stores nothing")
    options = parser.parse_args(argv)

    peers = [peer.partition("=")[::2] for peer in options.peers]
    alone = [
        peer.partition("=")[::2] for peer in (PEERS if options.alone == [] else options.alone or ())
    ]
    if unknown := [peer for peer, _ in peers + alone if peer not in PEERS]:
        parser.error(f"--peers or --alone has {unknown}, and takes only {list(PEERS)}")
    if not (2 <= options.turns <= 50 and 1 <= options.lead_in <= 500):
        parser.error("--turns must be from 2 to 50, and --lead-in from 1 to 500")
    jobs = [job._replace(turns=options.turns, lead_in=options.lead_in) for job in JOBS]
    jobs = [job.tiny() if options.tiny else job for job in jobs]
    if options.from_start is not None:
        options.turns, rest = divmod(options.from_start, STEPS_A_TURN)
        if rest or options.turns < 2:
            parser.error(
                f"--from-start takes a multiple of {STEPS_A_TURN}, and at least twice that"
            )
        jobs = [job._replace(turns=options.turns, from_start=True) for job in jobs]
    try:
        options.tasks = [
            (job, peer)
            for job in jobs
            for peer, pattern in dict(peers).items()
            if job.admits(peer) and all(re.search(p, job.label) for p in (options.only, pattern))
        ]
        options.alone = [
            (j.label, peer) for j in jobs for peer, p in alone if re.search(p, j.label)
        ]
    except re.error as error:
        parser.error(f"{error.pattern!r} is no regular expression: {error}")
    if not options.tasks:
        parser.error(f"--only and --peers match none of {[job.label for job in JOBS]}")
    if options.from_start and len({job.label for job, _ in options.tasks}) > 1:
        parser.error("--from-start times one job; choose it with --only")
    if options.unsloth_path and not options.unsloth_path.is_dir():
        parser.error(f"--unsloth-path {options.unsloth_path} is no folder")
    if "before" in dict(peers) and not baseline.package():
        parser.error('the peer "before" needs a copy from benchmarks.baseline on PYTHONPATH')
    if not options.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU here; --tiny runs on a CPU")
    return options


def describe(row: Row) -> str:
    figures = [text.format(row[key]) for key, text in _FIGURES.items() if key in row]
    if (pool := tables.pool_at(row, tables.EARLY_STEP)) is not None:
        figures.append(f"pool at step {tables.EARLY_STEP} {pool:.2f} GiB")
    if "peak_gib" in row:
        figures.append(f"peak {row['peak_gib'] - row['weights_gib']:.2f} GiB")
    return f"{row['peer']}: {', '.join(figures)}"


def summarize(rows: Sequence[Row]) -> bool:
    """Prints each peer beside stock, and returns whether all ran and agree with it."""
    good = not any("failure" in row for row in rows)
    for job in dict.fromkeys(row["job"] for row in rows):
        print(job)
        peers = {row["peer"]: row for row in rows if row["job"] == job}
        stock = peers.get("stock", {})
        for peer, row in peers.items():
            print(f"  {describe(row)}")
            if peer == "stock" or "losses" not in row:
                continue
            notes = [
                f"{speed} times {other}"
                for other in ("stock", "padded")
                if other != peer and (speed := tables.speed(peers, peer, other))
            ]
            if "losses" in stock and not agreement.faults(row, stock):
                gap = max(gap for name, gap in agreement.gaps(row, stock).items() if "loss" in name)
                notes.append(f"agrees with stock, in the loss to {gap:.3%}")
            else:
                good &= "losses" not in stock
            reasons = [reason[:100] for reason in row.get("reasons", [])[:2]]
            print(f"    {'; '.join([*notes, *tables.remarks(row, stock), *reasons])}")
    return good


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    logs = (options.logs or Path(tempfile.mkdtemp(prefix="normswap-jobs-"))).absolute()
    logs.mkdir(parents=True, exist_ok=True)
    print(f"Each process's output is in {logs}.", flush=True)
    unsloth_path = options.unsloth_path and options.unsloth_path.absolute()
    settings = schedule.Settings(logs, options.timeout, options.alone, unsloth_path)
    name = "job_from_start" if options.from_start else "job"
    setup = {
        "run": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "cpu": _cpu(),
        "plan": [0 if options.from_start else options.lead_in, options.turns],
    }
    start, rows = time.monotonic(), {}
    for row in schedule.run(options.tasks, settings):
        rows[row["job"], row["peer"]] = row
        print(f"[{time.monotonic() - start:3.0f} s] {row['job']}: {describe(row)}", flush=True)
        if not options.tiny:
            store.update(name, row | setup, ("job", "peer"))
    print(f"\nOn {setup['cpu']}, in {time.monotonic() - start:.0f} s:")
    return int(not summarize(list(rows.values())))


def _cpu() -> str:
    """With its model's number, because a virtual machine often gives only a vague name."""
    text = Path("/proc/cpuinfo").read_text()
    found = dict(re.findall(r"^(model name|model|vendor_id)\s*: (.*)", text, re.MULTILINE))
    name = found.get("model name", "unknown").replace("unknown", found.get("vendor_id", "a CPU"))
    return f"{name}, model {found.get('model', 'unknown')}"


if __name__ == "__main__":
    # Leaving by an exception ends the workers too, which the signal does not reach.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
