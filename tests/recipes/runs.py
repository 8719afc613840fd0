"""Running a recipe in this process, and reading what it leaves."""

import argparse
import json
import re

import pytest

from recipes.helpers import data
from tests.support import DEVICE

# On a GPU the recipes train in bf16, whose unit in the last place is 2**-7 at most.
CLOSE = 1e-4 if DEVICE == "cpu" else 2**-7


def run(recipe, *arguments, output):
    recipe.main([*map(str, arguments), "--output", str(output)])
    return json.loads((output / "metrics.json").read_text())


def assert_same_losses(ours, expected):
    assert ours["losses"] == pytest.approx(expected["losses"], rel=CLOSE)


def assert_ran_on_triton(printed):
    # Without dropout, a fused LoRA layer needs no kernel of ours. Nor do whole blocks.
    table = printed[printed.rindex(" norms: ") :]
    table = re.sub(r".*(LoRA layer|  unpad  |  replay  ).*", "", table)
    assert set(re.findall(r"  (triton|pytorch|skipped|not run yet)\b", table)) == {"triton"}, table


def write_lines(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def source(path, *arguments, **others):
    """The options of a recipe that is given this --data."""
    data.add_options(parser := argparse.ArgumentParser(), "")
    return parser.parse_args(["--data", str(path), *arguments], argparse.Namespace(**others))
