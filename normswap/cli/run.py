"""`normswap run`: a program, unchanged, with normswap on in each trainer that it creates."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from normswap.cli import programs, settings, watch

_OPTIONS = ("kernel", "fuse", "exclude", "strict", "recompute", "replay", "unpad")
_NOTHING = (
    "nothing was patched by `normswap run`. The program gave no model with a norm that can be "
    "swapped to a Hugging Face or Lightning trainer, to Fabric or to accelerate; in a loop without "
    "them, call normswap.patch(model) and start it with python."
)


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        return _refuse("run needs a script, or -m and a module")
    if problem := _check(options):
        return _refuse(problem)
    name, first_process = program[0], os.getpid()
    is_main = os.environ.get("RANK", "0") == "0"

    folder = Path(tempfile.mkdtemp(prefix="normswap-"))
    _turn_on({key: getattr(options, key) for key in _OPTIONS}, folder)
    # Looking for a module imports its package, which may import a trainer or read the arguments.
    sys.argv = list(program)
    target, fails = None, False
    try:
        target = programs.find_module(name) if options.is_module else programs.find_script(name)
        if target is None:
            kind = "module to run" if options.is_module else "script"
            return _refuse(f"there is no {kind} named {name!r}")
        programs.execute(target)
        fails = options.strict and os.getpid() == first_process and not _summaries(folder)
        return int(fails)
    finally:
        # A process that the program has forked comes through here too.
        if os.getpid() == first_process:
            lines = _summaries(folder, options.report)
            shutil.rmtree(folder, ignore_errors=True)
            if fails or (is_main and target):
                nothing = f"normswap: {'--strict, but' if fails else 'warning:'} {_NOTHING}"
                sys.stdout.flush()
                print("\n".join(lines) or nothing, file=sys.stderr)


def _check(options: argparse.Namespace) -> str:
    """What would otherwise stop the program only once it has loaded its model and its data."""
    if options.recompute and not options.fuse:
        return "--recompute works on fused kernels, so it cannot go with --no-fuse"
    if options.kernel == "triton" and importlib.util.find_spec("triton") is None:
        return "--kernel triton needs Triton, which is not installed"
    return ""


def _summaries(folder: Path, with_tables: bool = False) -> list[str]:
    """Each process has left a file for each of its models. Of several ranks, the first speaks."""
    records = []
    for path in folder.iterdir():
        # A process may have been killed as it wrote.
        with contextlib.suppress(ValueError):
            records.append((path.name.partition("-")[0], json.loads(path.read_text())))
    first = min((record["rank"] for _, record in records), default=0)
    models: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for process, record in records:
        if record["rank"] == first:
            models[record["line"], f"\n{record['table']}" * with_tables][process] += 1
    counts = {texts: max(processes.values()) for texts, processes in sorted(models.items())}
    return [line + f" ({n} models)" * (n > 1) + table for (line, table), n in counts.items()]


def _refuse(problem: str) -> int:
    print(f"normswap: {problem}", file=sys.stderr)
    return 2


def _turn_on(options: dict[str, object], folder: Path) -> None:
    """Here and in child processes, which is where TRL's command line and launchers train."""
    settings.publish(options, folder)
    paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    watch.start()
