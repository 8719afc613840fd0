"""All of Liger-Kernel as one variant among others, although its patch is for the whole process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from normswap.cli.errors import UsageError, explain, require

_PATCHED_MODULES = ("transformers.models.", "transformers.loss", "torch.nn")
_ABSENT = object()


class _Change(NamedTuple):
    owner: Any
    name: str
    stock: Any
    liger: Any


class Patch:
    """Applies Liger's own patch to `model`. What it does beyond that model is kept for `active`."""

    def __init__(self, model: nn.Module, **options: bool) -> None:
        patches = require("liger_kernel.transformers.monkey_patch", "--liger")
        model_type = model.config.model_type  # type: ignore[union-attr]
        if model_type not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:
            raise UsageError(f"Liger-Kernel has no patch for {model_type} models; drop --liger.")
        before = [(owner, dict(vars(owner))) for owner in _owners(model)]
        try:
            patches.MODEL_TYPE_TO_APPLY_LIGER_FN[model_type](model=model, **options)
        except Exception as error:
            raise explain("Liger-Kernel cannot patch this model", error) from None
        finally:
            self.changes = [
                _Change(owner, name, stock.get(name, _ABSENT), value)
                for owner, stock in before
                for name, value in vars(owner).items()
                # A Python module's new names are only what has been imported in the meantime.
                if stock.get(name, _ABSENT) is not value
                and (name in stock or isinstance(owner, type))
            ]
            self._restore()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Must cover the backward too, in which checkpointing repeats the forward."""
        for change in self.changes:
            setattr(change.owner, change.name, change.liger)
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        for change in self.changes:
            if change.stock is _ABSENT:
                delattr(change.owner, change.name)
            else:
                setattr(change.owner, change.name, change.stock)


def _owners(model: nn.Module) -> list[Any]:
    """The Python modules and the classes whose attributes the patch may replace."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith(_PATCHED_MODULES)]
    homes = {type(layer).__module__ for layer in model.modules()}
    defined = [value for home in homes for value in vars(sys.modules[home]).values()]
    classes = {v for v in defined if isinstance(v, type) and issubclass(v, nn.Module)}
    return [*{id(module): module for module in modules if module}.values(), *classes]
