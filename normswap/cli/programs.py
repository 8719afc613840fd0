"""Finding a program and running it in this process, as `python` would."""

from __future__ import annotations

import builtins
import importlib.metadata
import importlib.util
import os
import pkgutil
import shutil
import sys
import sysconfig
import threading
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


def why_not_python(name: str) -> str:
    """For a shell script, or a command such as `python` itself; otherwise ""."""
    if os.path.isfile(name) and not name.endswith(".py"):
        try:
            _code_of(name)
        except (SyntaxError, ValueError) as error:
            return f"{name!r} is not a Python script: {error}"
    elif not os.path.exists(name) and shutil.which(name) and not _is_command(name):
        return f"{name!r} is not a Python script or a Python package's command"
    return ""


def _is_command(name: str) -> bool:
    return bool(importlib.metadata.entry_points(group="console_scripts", name=name))


def _code_of(path: str) -> CodeType:
    with open(path, "rb") as file:
        code = pkgutil.read_code(file)
    return code or compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def find_script(name: str) -> str | ModuleSpec | None:
    """A file, a folder or archive with a `__main__.py`, or a package's command such as `trl`."""
    if os.path.exists(name):
        if spec := PathFinder.find_spec("__main__", [os.path.abspath(name)]):
            _import_from(os.path.abspath(name))
            return spec
    path: str | None = name
    if not os.path.isfile(name):
        folders = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        path = shutil.which(name, path=folders) if _is_command(name) else None
    if path:
        _import_from(os.path.dirname(os.path.realpath(path)))
        sys.argv[0] = path
    return path and os.path.abspath(path)


def find_module(name: str) -> ModuleSpec | None:
    _import_from(os.getcwd())
    try:
        spec = importlib.util.find_spec(name) if name and not name.startswith(".") else None
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
    except ModuleNotFoundError as error:
        # If something else is missing, the package exists and its own import has failed.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None
    if spec and spec.origin:
        sys.argv[0] = spec.origin
    return spec


def _import_from(folder: str) -> None:
    """In place of the entry that Python made for normswap."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder


def execute(target: str | ModuleSpec) -> None:
    """Returns if the program succeeds, also by `sys.exit(0)`, once its threads have ended.

    `runpy` would take its `__main__` away before then, and with it what pickles its classes.
    """
    main: Any
    if isinstance(target, ModuleSpec):
        main = importlib.util.module_from_spec(target)
        code = main.__loader__.get_code(target.name)
    else:
        main = ModuleType("__main__")
        main.__file__, main.__loader__ = target, SourceFileLoader("__main__", target)
        code = _code_of(target)
    main.__name__, main.__builtins__ = "__main__", builtins
    sys.modules["__main__"] = main
    try:
        exec(code, vars(main))
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    # As `multiprocessing` ends a process. Joining them ourselves would wait for idle thread pools.
    threading._shutdown()  # type: ignore[attr-defined]
