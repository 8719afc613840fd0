"""Waiting for a program to import a trainer. Until it does, not even PyTorch is loaded."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TRAINERS = {
    "accelerate.accelerator",
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
    "lightning.fabric.fabric",
    "lightning_fabric.fabric",
}


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in TRAINERS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                _attach(module)

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _attach(module: ModuleType) -> None:
    from normswap.cli.attach import attach

    attach(module)


def start() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        for name in TRAINERS & sys.modules.keys():
            _attach(sys.modules[name])
