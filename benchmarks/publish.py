"""Redraws the chart, and the tables in docs/performance.md, from the committed results."""

from __future__ import annotations

import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt

from benchmarks import store
from benchmarks.cases import CASES, Case
from benchmarks.crossover import BATCHES
from benchmarks.models import MODELS, PRECISIONS

DOCS = store.RESULTS.parent.parent / "docs"
PEERS = {"ours": "normswap", "aten": "ATen", "compiled": "compiled", "liger": "Liger"}


def table(name: str, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """A Markdown table, with the card and versions of the results called `name` beneath it."""
    lines = [header, ["---"] * len(header), *rows]
    card, *versions = store.load(name)["environment"].items()
    source = ", ".join([card[1], *[" ".join(version) for version in versions]])
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + f"\n\n{source}."


def whole_step() -> str:
    rows = []
    for row in store.load("whole_step")["rows"]:
        times, peaks = row["milliseconds"], row["peak_gib"]
        speeds = [f"{times['stock'] / times[name]:.2f}" for name in ("patched", "ceiling")]
        memory = f"{peaks['stock']:.1f} → {peaks['patched']:.1f}"
        rows.append([_label(row["model"]), f"{times['stock']:.0f}", *speeds, memory])
    return table(
        "whole_step", ["model, batch", "stock ms", "normswap", "ceiling", "peak GiB"], rows
    )


def backbones(field: str, labels: Sequence[str]) -> str:
    def cell(values: dict[str, float], label: str) -> str:
        return f"{values[label]:.2f}" if field == "held_gib" else _speed(values, label)

    rows = [
        [case, *[" / ".join(cell(r[field], n) for r in both if n in r[field]) for n in labels]]
        for case, both in _by_case("step").items()
    ]
    return table("step", ["model, batch", *[n.replace("ours", "normswap") for n in labels]], rows)


def blocks() -> str:
    rows = []
    for case, both in _by_case("step").items():
        if "compiled_ratio" in both[0]:
            ratios = " / ".join(f"{row['compiled_ratio']:.3f}" for row in both)
            rows.append([case, *_speeds(both, "ours", "blocks compiled"), ratios])
    header = ["model, batch", "normswap", "blocks compiled", "both ÷ blocks compiled"]
    return table("step", header, rows)


def one_norm(plain: bool) -> str:
    measured = {
        Case(row["kind"], row["variant"], tuple(row["shape"])): row["microseconds"]
        for row in store.load("norm")["rows"]
    }
    cases = [c for c in CASES if (c.variant == "plain" and c.kind != "swish") == plain]
    scores = {c: [100 * measured[c]["floor"] / measured[c][peer] for peer in PEERS] for c in cases}
    rows = [[c.kind, c.variant, "×".join(map(str, c.shape)), *map(round, scores[c])] for c in cases]
    for kinds in (["rms"], ["layer"], ["rms", "layer"]) if plain else ():
        columns = zip(*[scores[case] for case in cases if case.kind in kinds], strict=True)
        means = [f"**{statistics.geometric_mean(column):.0f}**" for column in columns]
        rows.append([" and ".join(kinds), "plain", "geometric mean", *means])
    return table("norm", ["norm", "case", "shape", *PEERS.values()], rows)


def host() -> str:
    labels = {"aten": "ATen", "ours, auto": "`auto`", "ours": "`triton`"}
    labels |= {"ours, as a layer": "`triton`, our own layer", "liger": "Liger"}
    labels |= {"compiled": "compiled", "eager": "eager"}
    rows = [
        [row["kind"], *[row["microseconds"].get(name, "") for name in labels]]
        for row in store.load("host")["rows"]
    ]
    return table("host", ["norm", *labels.values()], rows)


def elementwise() -> str:
    rows = [[k, v["ours"], v["aten"]] for k, v in store.load("elementwise")["rows"][0].items()]
    return table("elementwise", ["operation", "normswap µs", "ATen µs"], rows)


def scaling() -> str:
    (row,) = store.load("scaling")["rows"]
    rows = [
        [n, us, f"{row['scratch_bytes'][n] / 2**20:.1f}"] for n, us in row["microseconds"].items()
    ]
    return table("scaling", ["rows", "µs", "scratch MiB"], rows)


def start_up() -> str:
    (row,) = store.load("start_up")["rows"]
    header = ["`import normswap` after torch, ms", "patching a 70B Llama on the meta device, ms"]
    return table("start_up", header, [[row["import"], row["patch"]]])


def first_step() -> str:
    seconds = store.load("first_step")["rows"][0]["seconds"]
    header = [f"{name.replace('ours', 'normswap')}, s" for name in seconds]
    return table("first_step", header, [map(statistics.median, seconds.values())])


def generate() -> str:
    rows = [
        [model, times["stock"], f"{times['stock'] / times['ours']:.2f}"]
        for model, times in store.load("generate")["rows"][0].items()
    ]
    return table("generate", ["model", "stock ms a token", "normswap"], rows)


def soak() -> str:
    rows = [
        [step, f"{row['allocated_bytes']:,}", row["peak_host_mib"], row["kernels"]]
        for step, row in store.load("soak")["rows"][0]["after_step"].items()
    ]
    return table("soak", ["after step", "GPU bytes", "host MiB", "kernels compiled"], rows)


def crossover() -> str:
    rows = [
        [case, *_speeds(both, "stock", "triton", "auto"), both[0]["auto"]]
        for case, both in _by_case("crossover", order=BATCHES).items()
    ]
    return table("crossover", ["model, batch", "stock", "`triton`", "`auto`", "`auto` ran"], rows)


def recipe() -> str:
    header = ["run", "loss, step 1 → 200", "validation loss", "tokens a second", "peak GiB"]
    rows = [
        [
            row["variant"].replace("ours", "normswap"),
            f"{row['losses'][0]} → {row['losses'][-1]}",
            "{validation_loss_before:.3f} → {validation_loss_after:.3f}".format(**row),
            f"{row['tokens_per_second']:,.0f}",
            f"{row['peak_gib']:.1f}",
        ]
        for row in store.load("recipe")["rows"]
    ]
    return table("recipe", header, rows)


def _by_case(name: str, order: Iterable[str] = MODELS) -> dict[str, list[Any]]:
    """The bf16-true and the bf16-mixed row of each model and batch, with the models in `order`."""
    measured = store.load(name)["rows"]
    cases: dict[str, list[Any]] = {}
    for model, precision, row in itertools.product(order, PRECISIONS, measured):
        if (row["model"], row["precision"]) == (model, precision):
            cases.setdefault(_label(model, row["batch"]), []).append(row)
    return cases


def _speeds(both: Sequence[Any], *labels: str) -> list[str]:
    """One cell per variant: bf16-true / bf16-mixed."""
    return [" / ".join(_speed(row["milliseconds"], label) for row in both) for label in labels]


def _speed(milliseconds: dict[str, float], label: str) -> str:
    """Stock's time, or another variant's speed as a multiple of stock's."""
    stock = milliseconds["stock"]
    return f"{stock:.0f} ms" if label == "stock" else f"{stock / milliseconds[label]:.2f}"


def _label(model: str, batch: Sequence[int] = ()) -> str:
    batch = batch or MODELS[model].batch
    return f"{model.removesuffix(' small')}, " + (
        f"{batch[0]} images" if len(batch) == 4 else f"{batch[0]}×{batch[1]}"
    )


def draw_chart() -> None:
    results = store.load("step")
    mixed = {
        r["model"]: r["milliseconds"] for r in results["rows"] if r["precision"] == "bf16-mixed"
    }
    models = [model for model in MODELS if "ceiling" in mixed[model]]
    series = [("Liger", "Liger's norms", "#e69f00"), ("ours", "normswap", "#0072b2")]
    series.append(("ceiling", "norms deleted", "#bbbbbb"))
    plt.rcParams["svg.hashsalt"] = "normswap"
    figure, axes = plt.subplots(figsize=(10, 3.6), layout="constrained")
    for offset, (key, label, colour) in enumerate(series):
        speeds = [mixed[model]["stock"] / mixed[model][key] for model in models]
        places = [position + 0.28 * (offset - 1) for position in range(len(models))]
        axes.bar_label(
            axes.bar(places, speeds, 0.28, label=label, color=colour), fmt="%.2f", size=8
        )
    axes.axhline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(models)), [_label(m).replace(", ", "\n") for m in models], size=8)
    axes.set_ylabel("speed, as a multiple of stock")
    axes.set_title(f"Backbone forward and backward, bf16-mixed, {results['environment']['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


def main() -> None:
    peers = ["F.rms_norm", "Liger", "norms compiled", "ceiling"]
    makers = [whole_step, recipe, blocks, crossover, generate, host, elementwise, scaling]
    tables = {make.__name__: make() for make in [*makers, start_up, first_step, soak]}
    tables["speed"] = backbones("milliseconds", ["stock", *peers, "ours, fuse=False", "ours"])
    tables["memory"] = backbones("held_gib", ["stock", "F.rms_norm", "Liger", "ceiling", "ours"])
    tables |= {"plain": one_norm(True), "other": one_norm(False)}
    page = DOCS / "performance.md"
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda m: f"{m[1]}{tables[m[2]]}\n{m[3]}", page.read_text()))
    draw_chart()


if __name__ == "__main__":
    main()
