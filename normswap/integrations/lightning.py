"""Lightning's `Trainer` and `Fabric`, under both import names."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

_UNSEEN = (
    "normswap: the callback was given no model, because Fabric's `setup_module` calls no "
    "callback; call `normswap.patch(model)` before it, or use `fabric.setup(model)`."
)


def callback_classes() -> tuple[type, ...]:
    """Imports the `Callback` of each name, because each one's CLI accepts only its own."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(package).Callback)
    return tuple(dict.fromkeys(found))


class Hooks:
    """The hooks of a Lightning or Fabric callback, for a `Patcher`."""

    strict: bool
    _apply: Callable[..., list[str]]
    _patch: Callable[..., None]
    _after_step: Callable[..., None]
    _warn: Callable[..., None]
    _fabric_set_up = False

    def setup(self, trainer: Any, pl_module: nn.Module, stage: str) -> None:
        # A model built in `configure_model` does not exist yet, so complaints wait.
        if not self.strict:
            self._apply(pl_module, strict=False)

    def on_fit_start(self, trainer: Any, pl_module: nn.Module) -> None:
        self._patch(pl_module, trainer.is_global_zero)

    def on_validation_start(self, trainer: Any, pl_module: nn.Module) -> None:
        if trainer.state.fn != "fit":
            self._patch(pl_module, trainer.is_global_zero)

    on_test_start = on_predict_start = on_fit_start

    def on_train_batch_end(self, trainer: Any = None, *args: Any, **kwargs: Any) -> None:
        # Loops on Fabric often call a hook of this name, with arguments of their own.
        if strategy := getattr(trainer, "strategy", None):
            self._after_step(strategy.root_device, strategy.is_global_zero)

    def on_after_setup(self, fabric: Any, module: nn.Module) -> None:
        """Fabric calls this from `setup`."""
        self._fabric_set_up = True
        self._patch(module, fabric.is_global_zero)

    def on_after_optimizer_step(self, strategy: Any, optimizer: Any) -> None:
        """The only hook that Fabric itself calls in a step."""
        if self._fabric_set_up:
            self._after_step(strategy.root_device, strategy.is_global_zero)
        elif self.strict:
            raise ValueError(_UNSEEN)
        elif strategy.is_global_zero:
            self._warn(_UNSEEN)


def attach_to_trainer(trainer_class: Any, make_callback: Callable[[], Hooks]) -> None:
    """Gives every `Trainer` a callback, unless it has one."""
    initialize = trainer_class.__init__

    @functools.wraps(initialize)
    def with_callback(trainer: Any, *args: Any, **kwargs: Any) -> None:
        initialize(trainer, *args, **kwargs)
        if not any(isinstance(callback, Hooks) for callback in trainer.callbacks):
            trainer.callbacks = [make_callback(), *trainer.callbacks]

    trainer_class.__init__ = with_callback


def attach_to_fabric(fabric_class: Any, make_callback: Callable[[], Hooks]) -> None:
    """Gives every `Fabric` a callback, and calls it from `setup_module` too."""
    setup, setup_module = fabric_class.setup, fabric_class.setup_module

    def callback_of(fabric: Any) -> Hooks:
        if not any(isinstance(callback, Hooks) for callback in fabric._callbacks):
            fabric._callbacks.append(make_callback())
        return next(callback for callback in fabric._callbacks if isinstance(callback, Hooks))

    @functools.wraps(setup)
    def setup_with_callback(fabric: Any, *args: Any, **kwargs: Any) -> Any:
        callback_of(fabric)
        return setup(fabric, *args, **kwargs)

    @functools.wraps(setup_module)
    def setup_module_with_callback(fabric: Any, *args: Any, **kwargs: Any) -> Any:
        module = setup_module(fabric, *args, **kwargs)
        callback_of(fabric).on_after_setup(fabric, module)
        return module

    fabric_class.setup, fabric_class.setup_module = setup_with_callback, setup_module_with_callback
