"""Whole finetuning jobs through TRL's SFTTrainer, beside the peers, in ms a micro-batch.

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
from benchmarks.job import agreement, schedule
from benchmarks.job.jobs import EXTRA_PEERS, JOBS, PEERS
from benchmarks.job.schedule import Row

_FIGURES = {
    "milliseconds": "wall {} ms",
    "gpu_milliseconds": "GPU {} ms",
    "floor_milliseconds": "floor {} ms",
    "weights_gib": "weights {} GiB",
    "peak_gib": "peak {} GiB",
    "reserved_gib": "reserved {} GiB",
    "losses": "loss {0[0]} first",
    "graphs_compiled_while_timed": "{} graphs compiled while timed",
    "norms_on_triton": "{} norms on Triton",
    "failure": "FAILED: {}",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.job", description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="a pattern for the jobs, such as '1.7B|unpadded'")
    add("--peers", nargs="+", choices=PEERS + EXTRA_PEERS, default=PEERS, help="ours is normswap")
    add("--unsloth-path", type=Path, help="a folder of packages for Unsloth's processes alone")
    add("--start-timeout", type=float, default=200, help="seconds for importing and compiling")
    add("--timeout", type=float, default=90, help="seconds for each later stage of a process")
    add("--logs", type=Path, help="a folder for each process's output")
    add("--tiny", action="store_true", help="debug with tiny models, on a CPU too; stores nothing")
    options = parser.parse_args(argv)
    try:
        options.jobs = [job for job in JOBS if re.search(options.only, job.label)]
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    if not options.jobs:
        parser.error(f"--only matches none of {[job.label for job in JOBS]}")
    if options.unsloth_path and not options.unsloth_path.is_dir():
        parser.error(f"--unsloth-path {options.unsloth_path} is no folder")
    if "before" in options.peers and not baseline.package():
        parser.error('the peer "before" needs a copy from benchmarks.baseline on PYTHONPATH')
    if not options.tiny and not torch.cuda.is_available():
        parser.error("there is no GPU here; --tiny runs on a CPU")
    return options


def check_losses(rows: Sequence[Row]) -> bool:
    """Prints how far each peer lies from stock, and returns whether all agree with it."""
    stocks = {row["job"]: row for row in rows if row["peer"] == "stock" and "losses" in row}
    agree = True
    for row in rows:
        if row["peer"] == "stock" or "losses" not in row:
            continue
        verdict = "losses not checked, because stock has none in this run"
        if stock := stocks.get(row["job"]):
            gaps = ", ".join(
                f"{name} {gap:.3%}" for name, gap in agreement.gaps(row, stock).items()
            )
            faults = "; ".join(agreement.faults(row, stock))
            verdict = f"DISAGREES with stock: {faults}" if faults else f"agrees with stock: {gaps}"
            agree &= not faults
        print(f"{row['job']}: {row['peer']}: {verdict}", flush=True)
    return agree


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    logs = options.logs or Path(tempfile.mkdtemp(prefix="normswap-jobs-"))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"Each process's output is in {logs}.", flush=True)
    settings = schedule.Settings(logs, options.start_timeout, options.timeout, options.unsloth_path)
    jobs = [job.tiny() if options.tiny else job for job in options.jobs]
    tasks = [(job, peer) for job in jobs for peer in dict.fromkeys(options.peers)]
    run = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    start, rows = time.monotonic(), {}
    for row in schedule.run(tasks, settings):
        rows[row["job"], row["peer"]] = row
        figures = ", ".join(text.format(row[key]) for key, text in _FIGURES.items() if key in row)
        print(
            f"[{time.monotonic() - start:3.0f} s] {row['job']}: {row['peer']}: {figures}",
            flush=True,
        )
        if not options.tiny:
            store.update("job", {**row, "run": run}, ("job", "peer"))
    agree = check_losses(list(rows.values()))
    return int(not agree or any("failure" in row for row in rows.values()))


if __name__ == "__main__":
    # Leaving by an exception ends the workers too, which the signal does not reach.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
