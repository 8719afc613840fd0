"""The committed results: one JSON file per benchmark, with the card and the versions."""

from __future__ import annotations

import json
from importlib import metadata
from pathlib import Path
from typing import Any

from normswap.timing import environment

RESULTS = Path(__file__).parent / "results"


def save(name: str, rows: list[dict[str, Any]]) -> None:
    versions = environment()
    for distribution in metadata.distributions(name="liger-kernel"):
        versions["liger-kernel"] = distribution.version
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    text = f'{{"environment": {json.dumps(versions)},\n "rows": [\n{lines}\n]}}\n'
    (RESULTS / f"{name}.json").write_text(text)


def load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text())
