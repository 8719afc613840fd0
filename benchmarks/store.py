"""The committed results: one JSON file per benchmark, with the card and the versions."""

from __future__ import annotations

import functools
import json
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import baseline
from normswap.cli.timing import environment

RESULTS = Path(__file__).parent / "results"


def update(name: str, row: dict[str, Any], keys: tuple[str, ...]) -> None:
    """Replaces the row with the same `keys`. Rows from another card or other versions go."""
    row, rows = json.loads(json.dumps(row)), []
    if (RESULTS / f"{name}.json").exists() and load(name)["environment"] == _versions():
        rows = load(name)["rows"]
    same = [i for i, old in enumerate(rows) if all(old[key] == row[key] for key in keys)]
    position = same[0] if same else len(rows)
    rows[position : position + 1] = [row]
    save(name, rows)


def per_platform(name: str) -> str:
    """A name for results that stand beside those of other cards and releases of Triton."""
    versions = _versions()
    return re.sub(r"[^\w.]+", "_", f"{name} {versions['card']} triton {versions['triton']}").lower()


def platforms(name: str) -> list[str]:
    return sorted(path.stem for path in RESULTS.glob(f"{name}_*_triton_*.json"))


@functools.cache
def _versions() -> dict[str, str]:
    versions = environment()
    for distribution in metadata.distributions(name="liger-kernel"):
        versions["liger-kernel"] = distribution.version
    if before := baseline.package():
        versions["before"] = before.COMMIT
    return versions


def save(name: str, rows: list[dict[str, Any]]) -> None:
    versions = _versions()
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    text = f'{{"environment": {json.dumps(versions)},\n "rows": [\n{lines}\n]}}\n'
    (RESULTS / f"{name}.json").write_text(text)


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())
