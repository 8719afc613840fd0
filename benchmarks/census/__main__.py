"""Counts what normswap takes, and writes results/census.json and results/census.md.

python -m benchmarks.census                                   # everything
python -m benchmarks.census --parts rotations mlps            # these parts; the others are kept
python -m benchmarks.census --parts models --only llama t5    # prints, and writes nothing
python -m benchmarks.census --specs                           # checks each distinct spec, in bf16
"""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from importlib import metadata
from typing import Any

import torch
import transformers

from benchmarks.census import adds, diffusion, models, norms, pages, sites, steps
from benchmarks.store import RESULTS

PARTS = {
    "models": models.count,
    "diffusers_models": diffusion.count,
    "classes": norms.count,
    "group_norms": norms.count_group_norms,
    "blocks": adds.count,
    "rotations": sites.count_rotations,
    "mlps": sites.count_mlps,
    "experts": sites.count_experts,
    "steps": steps.count,
}
FILE = RESULTS / "census.json"


def as_json(census: dict[str, Any]) -> str:
    """One line for each class or model."""

    def part(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        rows = [f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in value.items()]
        return "{\n" + ",\n".join(rows) + "\n}"

    return (
        "{\n" + ",\n".join(f'"{name}": {part(value)}' for name, value in census.items()) + "\n}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="model types, packages of transformers.models, or model classes of diffusers",
    )
    parser.add_argument("--specs", action="store_true", help="only check each distinct spec")
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    if options.specs:
        sys.exit(not norms.check_specs())
    if options.only:
        parts = {name: PARTS[name](options.only, options.workers) for name in options.parts}
        print(as_json(parts), end="")
        return

    versions = {name: metadata.version(name) for name in ("transformers", "diffusers")}
    census = json.loads(FILE.read_text()) if FILE.exists() else {}
    if any(census.get(name, version) != version for name, version in versions.items()):
        census = {}
    for name in [name for name in PARTS if name in options.parts]:
        census[name] = PARTS[name]([], options.workers)
        census = versions | {name: census[name] for name in PARTS if name in census}
        FILE.write_text(as_json(census))
    if missing := [name for name in PARTS if name not in census]:
        print(f"The pages are not written, for want of these parts: {' '.join(missing)}")
    else:
        print(pages.write(census))


if __name__ == "__main__":
    main()
