"""Copies an earlier commit's package under another name, so that one run can time both.

    python -m benchmarks.baseline COMMIT FOLDER

With FOLDER on `PYTHONPATH`, the benchmarks gain the variant "before".
"""

from __future__ import annotations

import importlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

NAME = "normswap_before"


def package() -> Any:
    """The copy, if there is one."""
    return importlib.util.find_spec(NAME) and importlib.import_module(NAME)


def main(commit: str, folder: str) -> None:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], text=True)

    for name in git("ls-tree", "-r", "--name-only", commit, "normswap").split():
        path = Path(folder, name.replace("normswap", NAME, 1))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(re.sub(r"\bnormswap\b", NAME, git("show", f"{commit}:{name}")))
    with Path(folder, NAME, "__init__.py").open("a") as file:
        file.write(f"COMMIT = {git('rev-parse', '--short', commit).strip()!r}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
