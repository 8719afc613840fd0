"""`normswap run`: a program, unchanged, with normswap on in each trainer that it creates."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

from normswap.cli import programs, settings, watch
from normswap.cli.ending import Ending

_OPTIONS = ("kernel", "fuse", "exclude", "strict", "recompute", "replay", "unpad")


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        return _refuse("run needs a script, or -m and a module")
    if problem := _check(options):
        return _refuse(problem)
    name = program[0]
    if not options.is_module and (problem := programs.why_not_python(name)):
        return _refuse(f"{problem}; name the Python program, as in `normswap run train.py`")
    folder = tempfile.mkdtemp(prefix="normswap-")
    ending = Ending(folder, os.getpid(), options.strict, options.report, settings.folders())
    _turn_on({key: getattr(options, key) for key in _OPTIONS}, ending)
    # Looking for a module imports its package, which may import a trainer or read the arguments.
    sys.argv = list(program)
    target, has_succeeded = None, False
    try:
        target = programs.find_module(name) if options.is_module else programs.find_script(name)
        if target is None:
            kind = "module to run" if options.is_module else "script"
            return _refuse(f"there is no {kind} named {name!r}")
        programs.execute(target)
        has_succeeded = True
    finally:
        status = ending.finish(has_started=target is not None, has_succeeded=has_succeeded)
    return status


def _check(options: argparse.Namespace) -> str:
    """What would otherwise stop the program only once it has loaded its model and its data."""
    if options.recompute and not options.fuse:
        return "--recompute works on fused kernels, so it cannot go with --no-fuse"
    if options.kernel == "triton" and importlib.util.find_spec("triton") is None:
        return "--kernel triton needs Triton, which is not installed"
    return ""


def _refuse(problem: str) -> int:
    print(f"normswap: {problem}", file=sys.stderr)
    return 2


def _turn_on(options: dict[str, object], ending: Ending) -> None:
    """Here and in child processes, which is where TRL's command line and launchers train."""
    settings.publish(options, ending)
    paths = [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    watch.start()
