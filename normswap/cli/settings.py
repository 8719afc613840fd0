"""What `normswap run` tells each process of its program, through the environment."""

from __future__ import annotations

import json
import os
from typing import Any

from normswap.cli.ending import Ending

_VARIABLE = "NORMSWAP_RUN"


def publish(options: dict[str, object], ending: Ending) -> None:
    os.environ[_VARIABLE] = json.dumps({"options": options, "ending": ending})


def options() -> dict[str, Any]:
    """The callback's keywords."""
    return json.loads(os.environ[_VARIABLE])["options"]


def ending() -> Ending:
    return Ending(*json.loads(os.environ[_VARIABLE])["ending"])


def folders() -> list[str]:
    """Where the runs that this process is part of collect their reports."""
    return [ending().folder, *ending().outer_folders] if _VARIABLE in os.environ else []
