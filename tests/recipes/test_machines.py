"""The recipes on Windows, and beside a GPU that torch cannot use."""

import ast
import sys
from types import SimpleNamespace

import torch

from recipes import finetune_lm
from recipes.helpers import runs
from tests.support import ROOT

UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


def test_nothing_that_windows_lacks_is_imported_at_the_start():
    imported = set()
    for path in [*ROOT.glob("recipes/**/*.py"), *ROOT.glob("normswap/**/*.py")]:
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    assert "torch" in imported
    assert not imported & UNIX_ONLY


def test_windows_reports_its_peak_working_set(monkeypatch):
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=3 * 2**30))
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setitem(sys.modules, "psutil", SimpleNamespace(Process=lambda: process))
    monkeypatch.setattr(runs, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runs.peak_gib() == 3


def test_a_recipe_says_why_it_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(finetune_lm.runs, "why_gpu_is_unusable", lambda: "the driver is old")
    finetune_lm.parse_options([])
    assert capsys.readouterr().err == "warning: running on the CPU, because the driver is old\n"
