"""Writes every measured figure of the README and the manual, and the chart, from the results.

A page asks for a passage with a line `<!-- name -->`, and it goes up to the next `<!-- end -->`.
The manual gets passages whose length is bounded. The full tables, and the notes that grow with
what went wrong, go to the README beside the results.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import cases, chart, experts, store
from benchmarks.job import tables as job_tables
from benchmarks.models import ROWS

ROOT = store.RESULTS.parent.parent
DETAILS = "benchmarks/results/README.md"
PAGES = [ROOT / page for page in ("README.md", "docs/performance.md", "docs/models.md", DETAILS)]
CHART = "docs/speed.svg"
NAMES = {"ours": "normswap", "aten": "ATen", "liger": "Liger"}
_MARKED = re.compile(r"( *)<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def jobs() -> dict[str, str]:
    if not (rows := _rows("job")):
        return {}
    return {
        "headline": _headline(rows),
        "unsloth_memory": _unsloth_memory(rows),
        "job_summary": _job_summary(rows),
        "jobs": _join(
            _table(*job_tables.times(rows)),
            _bullets([_machine("job", "torch", "triton"), *job_tables.notes(rows)]),
        ),
        "job_speed": _table(*job_tables.throughput(rows)),
        "job_memory": _table(*job_tables.memory(rows)),
        "job_warm_up": _table(*job_tables.warm_ups(rows)),
    }


def _headline(rows: Sequence[job_tables.Row]) -> str:
    speeds = [job_tables.speed(peers, "normswap") for peers in job_tables.by_job(rows).values()]
    text = f"Measured on an {_card('job')}, after warming up."
    if span := _span(speed.ratio for speed in speeds if speed):
        text += f" With no option set, normswap is {span} times as fast as stock."
    table = _table(*job_tables.headline(rows))
    if job_tables.CAVEAT in table or job_tables.failures(rows):
        text += f" [The notes]({DETAILS}#whole-jobs) explain each {job_tables.CAVEAT} and failure."
    return _join(table, _paragraph(text))


def _unsloth_memory(rows: Sequence[job_tables.Row]) -> str:
    if not (pairs := job_tables.both_timed(rows, "Unsloth", "normswap")):
        return "Unsloth's memory was not measured."
    shares = [job_tables.used_gib(theirs) / job_tables.used_gib(ours) for theirs, ours in pairs]
    less = sum(share < 1 for share in shares)
    claim = "**Unsloth needs less memory**" if less else "Unsloth needs no less memory"
    jobs = f"{less} of the {len(shares)} jobs" if 0 < less < len(shares) else "each job"
    return _paragraph(
        f"{claim} in {jobs} that both ran. Its peak above the weights is {_span(shares)} times "
        "normswap's."
    )


def _job_summary(rows: Sequence[job_tables.Row]) -> str:
    cpus = "; ".join(sorted({row["cpu"] for row in rows}))
    sentences = [_machine("job", "torch", "triton"), f"CPU: {cpus}."]
    if gap := job_tables.largest_gap(rows, ["normswap"]):
        sentences.append(gap.replace("The largest", "normswap's largest"))
    if pairs := job_tables.both_timed(rows, "normswap", "stock"):
        longer = max(ours["warm_up_seconds"] - stock["warm_up_seconds"] for ours, stock in pairs)
        sentences.append(f"Warming up takes it at most {longer:.0f} s longer than stock.")
    figure = f"![Speed of each whole job, as a multiple of stock's]({Path(CHART).name})"
    return _join(_table(*job_tables.summary(rows)), _paragraph(" ".join(sentences)), figure)


def backbones() -> dict[str, str]:
    measured = {row["row"]: row for row in _rows("step")}
    if not (rows := [measured[row.label] for row in ROWS if row.label in measured]):
        return {}

    def cell(row: dict[str, Any], label: str) -> str:
        times = [row[kind].get(label) for kind in ("milliseconds", "gpu_milliseconds")]
        return " / ".join(f"{time:.0f}" for time in times if time)

    labels = ["stock", "Liger", "compiled", "ours", "both"]
    lines = [[row["row"], *[cell(row, label) for label in labels]] for row in rows]
    notes = [_machine("step")]
    for row in rows:
        held, wall = row["held_gib"], row["milliseconds"]
        if {"stock", "ours", "recompute"} <= {*held}:
            notes.append(
                f"{row['row']} holds {held['stock']:.1f} GiB for the backward as stock and "
                f"{held['ours']:.1f} patched. With `recompute=True` it holds "
                f"{held['recompute']:.1f}, and takes {wall['recompute']:.0f} ms."
            )
    made = {"backbones": _join(_table(["model, batch", *labels], lines), _bullets(notes))}
    if speeds := [line for peer in labels[:3] if (line := _speed_on_backbones(rows, peer))]:
        header = ["against", "backbones", "median", "best", "worst"]
        made["backbone_summary"] = _join(
            _table(header, speeds), _machine("step", "torch", "triton")
        )
    return made


def _speed_on_backbones(rows: Sequence[dict[str, Any]], peer: str) -> list[Any]:
    """normswap's speed as a multiple of this peer's, over the rows that have both."""
    wall = {row["row"]: row["milliseconds"] for row in rows}
    speeds = {name: ms[peer] / ms["ours"] for name, ms in wall.items() if {peer, "ours"} <= {*ms}}
    if not speeds:
        return []
    median, best = statistics.median(speeds.values()), max(speeds.values())
    worst = min(speeds, key=speeds.__getitem__)
    return [peer, len(speeds), f"{median:.2f}", f"{best:.2f}", f"{speeds[worst]:.2f} ({worst})"]


def kernels() -> dict[str, str]:
    measured = {
        cases.Case(row["kind"], row["variant"], tuple(row["shape"])): row["microseconds"]
        for row in _rows("norm")
    }
    labels = ["aten", "liger", "compiled", "ours", "floor"]
    lines = [
        [
            f"{case.kind}, {case.variant}, {'×'.join(map(str, case.shape))}",
            *[round(measured[case][label]) for label in labels],
        ]
        for case in cases.CASES
        if case in measured
    ]
    return {"kernels": _join(_table(["norm", *labels], lines), _machine("norm"))} if lines else {}


def first_step() -> dict[str, str]:
    if not (rows := _rows("first_step")):
        return {}
    seconds = {name: statistics.median(runs) for name, runs in rows[0]["seconds"].items()}
    text = (
        f"Stock takes {seconds['stock']:.1f} s. normswap takes {seconds['ours, cold cache']:.1f} "
        f"s, or {seconds['ours, warm cache']:.1f} s once its kernels are cached."
    )
    return {"first_step": _paragraph(f"{text} {_machine('first_step')}")}


def from_start() -> dict[str, str]:
    if not (rows := _rows("job_from_start")):
        return {}
    notes = [_machine("job_from_start", "torch", "triton"), *job_tables.notes(rows)]
    return {"from_start": _table(*job_tables.from_start(rows)), "from_start_notes": _bullets(notes)}


def lora_convergence() -> dict[str, str]:
    if not (rows := _rows("lora_convergence")):
        return {}
    ours, stock = ([r["after"] for r in rows if r["variant"] == v] for v in ("ours", "stock"))
    text = (
        f"The validation loss falls from {rows[0]['before']:.4f} to {ours[0]:.4f} with normswap, "
        f"and to between {min(stock):.4f} and {max(stock):.4f} in {len(stock)} stock runs."
    )
    gap, spread = max(ours[0] - max(stock), min(stock) - ours[0]), max(stock) - min(stock)
    if 0 < gap < spread:
        text += f" The gap of {gap:.4f} is noise: the stock runs differ by up to {spread:.4f}."
    return {"lora_convergence": _paragraph(text)}


def unpad_convergence() -> dict[str, str]:
    if not (rows := _rows("unpad_convergence")):
        return {}
    gaps = {
        (row["variant"], row["precision"]): f"{row['mean_gap']:.2g}, {row['largest_gap']:.2g}"
        for row in rows
    }
    precisions = [*dict.fromkeys(precision for _, precision in gaps)]
    runs = {"unpad=True": "`unpad=True`", "stock, rearranged": "stock, rearranged"}
    lines = [[name, *[gaps.get((run, p), "") for p in precisions]] for run, name in runs.items()]
    return {"unpad_convergence": _table(["run", *precisions], lines)}


def unpad_census() -> dict[str, str]:
    counts = Counter(store.load("unpadding")["counts"])
    text = (
        f"Every block is unpadded in {counts['every block']} types, some in "
        f"{counts['some blocks']}, and none in {counts['no block']}. A result differs in "
        f"{counts['mismatch']}. No small model takes a step in {counts['no small model']}."
    )
    return {"unpad_census": _paragraph(text)}


def fill(page: str, made: dict[str, str]) -> str:
    """A passage whose results are gone says so, rather than keep its old figures."""

    def passage(match: re.Match[str]) -> str:
        indent, name = match.groups()
        text = f"<!-- {name} -->\n{made.get(name, 'Not measured.')}\n<!-- end -->"
        return textwrap.indent(text, indent)

    return _MARKED.sub(passage, page)


def _rows(name: str) -> list[dict[str, Any]]:
    return store.load(name)["rows"] if (store.RESULTS / f"{name}.json").exists() else []


def _card(name: str) -> str:
    return store.load(name)["environment"]["card"]


def _machine(name: str, *libraries: str) -> str:
    """The card, and the versions of `libraries` or else of all that were recorded."""
    used = store.load(name)["environment"]
    libraries = libraries or tuple(key for key in used if key not in ("card", "before"))
    return ", ".join([used["card"], *[f"{key} {used[key]}" for key in libraries]]) + "."


def _span(values: Iterable[float]) -> str:
    found = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.1f}" for value in found[:1] + found[-1:]))


def _table(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    names = [NAMES.get(cell, cell) for cell in header]
    first, *rest = [f"| {' | '.join(map(str, line))} |" for line in (names, *rows)]
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def _bullets(notes: Iterable[str]) -> str:
    return "\n".join(f"- {note}" for note in notes)


def _join(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def main() -> int:
    # Importing the census hides the GPU and the Hub from the whole process.
    from benchmarks.census import pages as census_pages

    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only name the pages that are stale")
    checks, census = parser.parse_args().check, store.load("census")
    made = {**jobs(), **backbones(), **kernels(), **first_step(), **lora_convergence()}
    made |= from_start() | unpad_convergence() | unpad_census()
    made |= {"experts": experts.table()} if _rows("experts") else {}
    made["reach"] = _paragraph(census_pages.headline(census))
    made["census"] = census_pages.summary(census)
    texts = {page: fill(page.read_text("utf-8"), made) for page in PAGES}
    if checks:
        stale = [page for page, text in texts.items() if page.read_text("utf-8") != text]
        for page in stale:
            print(f"{page.relative_to(ROOT)} is stale; run {parser.prog}", file=sys.stderr)
        return int(bool(stale))
    for page, text in texts.items():
        page.write_text(text, "utf-8")
    census_pages.write(census)
    if rows := _rows("job"):
        chart.draw(rows, _card("job"), ROOT / CHART)
    return 0


if __name__ == "__main__":
    sys.exit(main())
