"""The census as text: the manual's passages, and the full tables in results/census.md."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchmarks.store import RESULTS

Rows = Mapping[str, Any]

_CLASS_PARTS = {
    "blocks": "Adds before a norm",
    "rotations": "Rotary embeddings",
    "mlps": "Gated activations in MLPs",
    "experts": "Mixtures of experts",
}


def write(census: Mapping[str, Any]) -> str:
    """Returns the counts."""
    counts = [_transformers_counts(census), _diffusers_counts(census["diffusers_models"])]
    sections = [*_counts(census, *counts), *_full_tables(census)]
    (RESULTS / "census.md").write_text("\n\n".join(sections) + "\n")
    return "\n\n".join(counts)


def headline(census: Mapping[str, Any]) -> str:
    """The README's sentence."""
    return (
        f"In transformers {census['transformers']} it takes {_swapped(census['classes'])} norm "
        f"classes, {_passed(census['rotations'])} rotary embeddings and "
        f"{_passed(census['mlps'])} gated MLPs."
    )


def summary(census: Mapping[str, Any]) -> str:
    """The manual's table."""
    diffusion = _built(census["diffusers_models"]).values()
    rows = {
        "LayerNorm and RMSNorm classes": _swapped(census["classes"]),
        "GroupNorm classes": _swapped(census["group_norms"]),
        "blocks that add and then normalise": _passed(census["blocks"]),
        "rotary embeddings": _passed(census["rotations"]),
        "gated MLPs": _passed(census["mlps"]),
        "classes that use the experts interface": _passed(census["experts"]),
        **_matching_steps(census["steps"]),
        f"norm layers in diffusers {census['diffusers']}": _share(
            _total(diffusion, "swapped"), _total(diffusion, "norms")
        ),
    }
    return _table((f"transformers {census['transformers']}", "count"), rows.items())


def _counts(census: Mapping[str, Any], transformers: str, diffusers: str) -> list[str]:
    return [
        "# The census",
        _paragraph(
            "`python -m benchmarks.census` counts what normswap takes. After the counts come the "
            "reasons for all that is left alone. [census.json](census.json) has a line for every "
            "class and model, taken or not."
        ),
        f"## transformers {census['transformers']}",
        transformers,
        "### A training step of each model type",
        _paragraph(
            'Each type is made small and takes a step on random inputs, with `kernel="triton"`. '
            "Its outputs and every gradient are compared with the stock model's."
        ),
        _step_counts(census["steps"]),
        f"## diffusers {census['diffusers']}",
        diffusers,
        "## How it is counted",
        "\n".join(
            _paragraph(f"- {text}", indent="  ")
            for text in (
                "Models are built from their default configs. Classes are found by the names in "
                "their source, independently of normswap; one that cannot be built from guessed "
                "arguments counts as not taken.",
                "*Checked* is the check of `normswap inspect --verify`, in bf16 in "
                "Triton's interpreter. The class around a site is analysed, not run. Experts run "
                "whole, with small weights.",
                "In fp32, a step *matches* if each tensor is within 0.1% of its norm, or of the "
                "median tensor's if that is larger. In bf16, with `recompute=True`, its mean "
                "relative error against fp32 must be at most twice stock's. A model that refuses "
                "checkpointing takes the mixed step without it, and a step over 25 s is not "
                "counted. A mixture of experts can fail in bf16 if rounding sends one token to "
                "another expert, as it also does in stock.",
            )
        ),
    ]


def _diffusers_sites(models: Rows) -> str:
    taken = sum((Counter(entry["sites"]) for entry in models.values()), Counter())
    left: Counter[str] = Counter()
    for entry in models.values():
        for text, count in entry["sites_left"].items():
            left[text.partition(":")[0]] += count
    return _table(
        ("site", "taken", "left alone"),
        [(kind, f"{taken[kind]:,}", f"{left[kind]:,}") for kind in sorted({*taken, *left})],
    )


def _transformers_counts(census: Mapping[str, Any]) -> str:
    built = _built(census["models"]).values()
    with_norms = [entry for entry in built if entry["swapped"] or entry["skipped"]]
    with_units = [entry for entry in built if entry["fsdp_units"]]
    rows = {
        "LayerNorm- and RMSNorm-like classes swapped and checked": _swapped(census["classes"]),
        "model types with such norms that have none skipped": _share(
            sum(not entry["skipped"] for entry in with_norms), len(with_norms)
        ),
        "GroupNorm classes swapped and checked": _swapped(census["group_norms"]),
        "GroupNorm layers swapped, over all model types": _share(
            _total(built, "group_norms_swapped"), _total(built, "group_norms")
        ),
        "block classes that add and then normalise, with an add fused": _passed(census["blocks"]),
        "attention classes with a rotation, fused and checked": _passed(census["rotations"]),
        "MLP classes with a gated activation, fused and checked": _passed(census["mlps"]),
        "classes that use the experts interface, fused and checked": _passed(census["experts"]),
        "model types where accelerate's FSDP policy selects the same modules as in stock": _share(
            _total(built, "fsdp_same"), len(built)
        ),
        "of these, model types where it selects any": len(with_units),
        "model types with no LayerNorm- or RMSNorm-like layer": len(built) - len(with_norms),
        "model types that do not build from a default config": len(census["models"]) - len(built),
    }
    return _table(("what", "count"), rows.items())


def _matching_steps(steps: Rows) -> dict[str, Any]:
    stepped, rows = _built(steps), {}
    for use in dict.fromkeys(use for entry in stepped.values() for use in entry["uses"]):
        differences = {name: e["uses"][use] for name, e in stepped.items() if use in e["uses"]}
        rows[f"model types that match in {use}"] = _passed(differences)
    return rows


def _step_counts(steps: Rows) -> str:
    ran, rows = _built(steps).values(), _matching_steps(steps)
    triton, pytorch = _total(ran, "triton"), _total(ran, "pytorch")
    rows |= {
        "mismatches in fp32 where stock fails the same check if its weights move by 1e-7": sum(
            bool(entry.get("nudged")) for entry in ran
        ),
        "swapped norms and sites that ran on Triton, of those that ran": _share(
            triton, triton + pytorch
        ),
        "model types of which no small stock model takes a step": len(steps) - len(ran),
    }
    return _table(("what", "count"), rows.items())


def _diffusers_counts(models: Rows) -> str:
    built = _built(models).values()
    with_norms = [entry for entry in built if entry["norms"]]
    rows = {
        "norm layers swapped, GroupNorm included": _share(
            _total(built, "swapped"), _total(built, "norms")
        ),
        "model classes with norms that have none skipped": _share(
            sum(not entry["skipped"] for entry in with_norms), len(with_norms)
        ),
        "model classes with a norm class, rotation or gated activation that fails its check": sum(
            bool(entry["failed_checks"]) for entry in built
        ),
        "norm layers that take over an add": f"{_total(built, 'fused'):,}",
        "model classes that do not build from their default arguments": len(models) - len(built),
    }
    return _table(("what", "count"), rows.items())


def _full_tables(census: Mapping[str, Any]) -> list[str]:
    models, diffusion = _built(census["models"]), _built(census["diffusers_models"])
    classes = census["classes"] | census["group_norms"]
    sections = [
        "## Norm classes",
        _table(
            ("class", "status", "why"),
            [
                (f"`{name}`", entry["status"], entry.get("reason", ""))
                for name, entry in classes.items()
                if entry["status"] != "swapped"
            ],
        ),
        "## Norms in model types",
        _table(("model type", "class", "why"), _by_model(models, "skipped", "group_norms_left")),
    ]
    for part, title in _CLASS_PARTS.items():
        rows = sorted((reason, name) for name, reason in census[part].items() if reason)
        sections += [f"## {title}", _table(("class", "why"), [(f"`{n}`", r) for r, n in rows])]
    return [
        *sections,
        "## Model types whose FSDP units differ from stock's",
        _names(name for name, entry in models.items() if not entry["fsdp_same"]),
        "## Training steps that do not match stock's",
        _table(
            ("model type", "use", "patched", "stock in fp32, its weights moved by 1e-7"),
            [
                (name, use, difference, (entry["nudged"] or "matches") if use == "fp32" else "")
                for name, entry in _built(census["steps"]).items()
                for use, difference in entry["uses"].items()
                if difference
            ],
        ),
        "## Norms in diffusers",
        _table(("model class", "class", "why"), _by_model(diffusion, "skipped")),
        "## Sites in diffusers",
        _paragraph(
            "Counted by layer before any call. A site that is taken may lie in a branch that "
            "never runs, or meet operands that send it back to PyTorch."
        ),
        _diffusers_sites(diffusion),
        _table(("model class", "site", "layers"), _by_model(diffusion, "sites_left", code=False)),
        "## Failed checks in diffusers",
        _table(("model class", "layer", "why"), _by_model(diffusion, "failed_checks")),
        "## Models that do not build",
        "Their defaults are incomplete, or they need a download or another package.",
        _names(name for name in census["models"] if name not in models),
        _names(name for name in census["diffusers_models"] if name not in diffusion),
        "## Model types that take no training step",
        "The guessed sizes or inputs do not suit the stock model, or it stays too large.",
        _names(name for name, entry in census["steps"].items() if "error" in entry),
    ]


def _by_model(models: Rows, *keys: str, code: bool = True) -> list[tuple[str, str, Any]]:
    return [
        (model, f"`{name}`" if code else name, value)
        for model, entry in models.items()
        for name, value in {k: v for key in keys for k, v in entry.get(key, {}).items()}.items()
    ]


def _built(models: Rows) -> Rows:
    return {name: entry for name, entry in models.items() if "error" not in entry}


def _total(entries: Iterable[Mapping[str, Any]], key: str) -> int:
    return sum(entry.get(key, 0) for entry in entries)


def _swapped(classes: Rows) -> str:
    status = Counter(entry["status"] for entry in classes.values())
    return _share(status["swapped"], len(classes) - status["no norm"])


def _passed(outcomes: Mapping[str, str]) -> str:
    return _share(sum(not reason for reason in outcomes.values()), len(outcomes))


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.1%})"


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else "None."


def _names(names: Iterable[str]) -> str:
    return _paragraph(", ".join(names) or "None.")


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)
