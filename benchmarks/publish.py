"""Redraws the chart, and the tables of the manual and of both READMEs, from the results."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import cases, fusions, store
from benchmarks.job import tables as job_tables
from benchmarks.models import DIFFUSION, ROWS

DOCS = store.RESULTS.parent.parent / "docs"
NAMES = {"ours": "normswap", "aten": "ATen", "liger": "Liger", "compiled": "compiled"}


def markdown(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    lines = [[NAMES.get(cell, cell) for cell in header], ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def table(name: str, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """A Markdown table, with the card and versions of the results called `name` beneath it."""
    (_, card), *versions = store.load(name)["environment"].items()
    named = [f"{key} {value}" for key, value in versions if key != "before"]
    if "before" in header:
        named.append(f'"before" is commit {dict(versions)["before"]}')
    return f"{markdown(header, rows)}\n\n{', '.join([card, *named])}."


def steps(family: str) -> list[dict[str, Any]]:
    """The measured rows of "language", "diffusion" or "other" models."""
    measured = {row["row"]: row for row in store.load("step")["rows"]}
    return [
        measured[row.label]
        for row in ROWS
        if row.label in measured
        and family
        == (
            "language"
            if "Liger" in row.peers
            else "diffusion"
            if row.name in DIFFUSION
            else "other"
        )
    ]


def step_table(
    rows: Sequence[dict[str, Any]], labels: Sequence[str], cell: Callable[[Any, str], str]
) -> str:
    """Leaves out empty columns."""
    labels = [label for label in labels if any(cell(row, label) for row in rows)]
    lines = [[row["row"], *[cell(row, label) for label in labels]] for row in rows]
    return table("step", ["model, batch", *labels], lines)


def step_times(family: str, labels: Sequence[str]) -> str:
    def cell(row: dict[str, Any], label: str) -> str:
        times = [row[kind].get(label) for kind in ("milliseconds", "gpu_milliseconds")]
        return " / ".join(f"{time:.0f}" for time in times if time)

    return step_table(steps(family), [*labels, "floor"], cell)


def step_memory() -> str:
    def cell(row: dict[str, Any], label: str) -> str:
        return f"{row['held_gib'][label]:.2f}" if label in row["held_gib"] else ""

    rows = [row for family in ("language", "diffusion", "other") for row in steps(family)]
    return step_table(rows, ["stock", "Liger", "compiled", "ours", "recompute"], cell)


def jobs() -> dict[str, str]:
    """The tables of whole jobs, if those have been measured."""
    if not (store.RESULTS / "job.json").exists():
        return {}
    rows = store.load("job")["rows"]
    notes = "\n".join(f"- {note}" for note in job_tables.notes(rows, NAMES))
    return {
        "jobs": f"{table('job', *job_tables.times(rows))}\n\n{notes}",
        "job_memory": table("job", *job_tables.memory(rows)),
    }


def percents(name: str, wanted: Sequence[Any]) -> dict[Any, dict[str, float]]:
    """Each variant's percent of the floor, for those `wanted` cases that have been measured."""
    fields = wanted[0]._fields
    measured = {
        str([row[f] for f in fields]): row["microseconds"] for row in store.load(name)["rows"]
    }
    return {
        case: {label: 100 * times["floor"] / time for label, time in times.items()}
        for case in wanted
        if (times := measured.get(str([*case[:-1], list(case.shape)])))
    }


def case_cells(case: Any) -> list[str]:
    return [", ".join(case[:-1]), "×".join(map(str, case.shape))]


def scores(name: str, wanted: Sequence[Any], labels: Sequence[str]) -> str:
    rows = [
        [*case_cells(case), *[round(row[label]) if label in row else "" for label in labels]]
        for case, row in percents(name, wanted).items()
    ]
    return table(name, ["case", "shape", *labels], rows)


def platform_scores() -> str:
    """A column for each card and release of Triton, with "before" in brackets."""
    names = store.platforms("norm")
    columns = [percents(name, cases.CASES) for name in names]
    shared = [case for case in cases.CASES if all(case in column for column in columns)]
    rows = [
        [*case_cells(case), *["{ours:.0f} ({before:.0f})".format(**c[case]) for c in columns]]
        for case in shared
    ]
    means = [
        [
            statistics.geometric_mean(c[case][label] for case in shared)
            for label in ("ours", "before")
        ]
        for c in columns
    ]
    rows.append(["geometric mean", "", *["**{:.1f}** ({:.1f})".format(*pair) for pair in means]])
    used = [store.load(name)["environment"] for name in names]
    header = ["case", "shape", *["{card}, Triton {triton}".format(**one) for one in used]]
    source = "torch {torch}. In brackets is commit {before}, in the same run.".format(**used[0])
    return f"{markdown(header, rows)}\n\n{source}"


def recipe() -> str:
    rows = [
        [
            f"`{row['recipe']}`",
            NAMES.get(row["variant"], row["variant"]),
            f"{row['norms_on_triton']} of {row['norms']}",
            f"{row['losses'][0]:.3f} → {row['losses'][-1]:.3f}",
            f"{row['tokens_per_second']:,}",
            row["peak_gib"],
        ]
        for row in store.load("recipe")["rows"]
    ]
    header = ["recipe", "run", "norms on our kernels", "loss", "tokens a second", "peak GiB"]
    return table("recipe", header, rows)


def convergence() -> str:
    rows = store.load("convergence")["rows"]
    ends = {v: sorted(r["last_ten"] for r in rows if r["variant"] == v) for v in ("stock", "ours")}
    lines = [[NAMES.get(v, v), ", ".join(f"{loss:.3f}" for loss in ends[v])] for v in ends]
    return table("convergence", ["runs", "mean loss of the last ten steps"], lines)


def keyed(name: str, first: str, rows: dict[str, dict[str, Any]]) -> str:
    """A row for each key, and a column for each of its values' keys."""
    labels = list(next(iter(rows.values())))
    return table(
        name, [first, *labels], [[key, *map(row.get, labels)] for key, row in rows.items()]
    )


def tables() -> dict[str, str]:
    def only(name: str) -> Any:
        return store.load(name)["rows"][0]

    hosts = {row["kind"]: row["microseconds"] for row in store.load("host")["rows"]}
    firsts = {name: statistics.median(s) for name, s in only("first_step")["seconds"].items()}
    crossings = {
        f"{r['model']}, {r['batch'][0]}, {r['precision']}": {
            **r["milliseconds"],
            "`auto` ran": r["auto"],
        }
        for r in store.load("crossover")["rows"]
    }
    generated = {m: {v: ms[v] for v in ("stock", "ours")} for m, ms in only("generate").items()}
    scaled = only("scaling")
    scalings = {
        n: {"µs": us, "scratch bytes": scaled["scratch_bytes"][n]}
        for n, us in scaled["microseconds"].items()
    }
    return {
        **jobs(),
        "language": step_times(
            "language", ["stock", "Liger", "compiled", "ours", "recompute", "both"]
        ),
        "diffusion": step_times("diffusion", ["stock", "compiled", "ours", "both"]),
        "other": step_times("other", ["stock", "compiled", "ours", "both"]),
        "memory": step_memory(),
        "fusions": scores("fusions", fusions.CASES, ["ours", "stock", "compiled", "liger"]),
        "platforms": platform_scores(),
        "norm": scores("norm", cases.CASES, ["ours", "aten", "compiled", "liger"]),
        "recipe": recipe(),
        "convergence": convergence(),
        "host": keyed("host", "norm", hosts),
        "generate": keyed("generate", "ms a token", generated),
        "first_step": keyed("first_step", "", {"seconds": firsts}),
        "crossover": keyed("crossover", "model, batch; ms", crossings),
        "elementwise": keyed("elementwise", "µs", only("elementwise")),
        "scaling": keyed("scaling", "rows", scalings),
    }


def draw_chart() -> None:
    rows = steps("language")
    series = [("Liger", "all of Liger", "#e69f00"), ("compiled", "compiled blocks", "#999999")]
    series.append(("ours", "normswap", "#0072b2"))
    plt.rcParams["svg.hashsalt"] = "normswap"
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    for offset, (key, label, colour) in enumerate(series):
        speeds = [row["milliseconds"]["stock"] / row["milliseconds"][key] for row in rows]
        places = [position + 0.28 * (offset - 1) for position in range(len(rows))]
        bars = axes.bar(places, speeds, 0.28, label=label, color=colour)
        axes.bar_label(bars, fmt="%.2f", size=8)
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(rows)), [row["row"].replace(", ", "\n") for row in rows], size=8)
    axes.set_ylabel("speed, as a multiple of stock")
    card = store.load("step")["environment"]["card"]
    axes.set_title(f"Backbone forward and backward, wall time, {card}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper right")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


def main() -> None:
    made, marked = tables(), re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (DOCS.parent / "README.md", DOCS / "performance.md", store.RESULTS / "README.md"):
        page.write_text(marked.sub(lambda m: f"{m[1]}{made[m[2]]}\n{m[3]}", page.read_text()))
    draw_chart()


if __name__ == "__main__":
    main()
