"""What `normswap run` tells each process of its program, through the environment."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

_VARIABLE = "NORMSWAP_RUN"


def publish(options: dict[str, object], folder: Path) -> None:
    os.environ[_VARIABLE] = json.dumps({"options": options, "folder": str(folder)})


def options() -> dict[str, Any]:
    """The callback's keywords."""
    return json.loads(os.environ[_VARIABLE])["options"]


def folder() -> Path:
    """Where each process leaves its models' reports."""
    return Path(json.loads(os.environ[_VARIABLE])["folder"])
