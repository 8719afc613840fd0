"""Lightning's `Trainer` and `Fabric`, under both import names."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import nn

from normswap.integrations.arguments import first_instance, ignore

_TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")
_UNSEEN = (
    "normswap: the callback was given no model, because Fabric's `setup_module` calls no "
    "callback; call `normswap.patch(model)` before it, or use `fabric.setup(model)`."
)


def callback_class() -> type:
    """Derives from the `Callback` of each import name, because each one's CLI accepts only its own.

    The empty hooks that it would inherit insist on the `Trainer`'s arguments, which a loop on
    Fabric does not pass.
    """
    bases = []
    for package in _TRAINER_PACKAGES:
        with contextlib.suppress(ImportError):
            bases.append(importlib.import_module(package).Callback)
    hooks = [name for base in bases for name in dir(base) if name.startswith("on_")]
    members = dict.fromkeys([*hooks, "teardown"], ignore)
    return type("_Callback", tuple(dict.fromkeys(bases)), members)


def _trainer_in(*values: object) -> Any:
    return first_instance(values, "Trainer", *_TRAINER_PACKAGES)


class Hooks:
    """The hooks of a Lightning or Fabric callback, for a `Patcher`.

    A loop on Fabric may call any of them with arguments of its own, and is then ignored.
    """

    strict: Any
    _apply: Callable[..., list[str]]
    _patch: Callable[..., None]
    _after_step: Callable[..., None]
    _after_training: Callable[[], None]
    _warn: Callable[..., None]
    _fabric_set_up = False

    def setup(self, /, *args: object, **kwargs: object) -> None:
        # A model built in `configure_model` does not exist yet, so complaints wait.
        if (trainer := _trainer_in(*args, *kwargs.values())) and not self.strict:
            self._apply(trainer.lightning_module, strict=False)

    def on_fit_start(self, /, *args: object, **kwargs: object) -> None:
        if trainer := _trainer_in(*args, *kwargs.values()):
            self._patch(trainer.lightning_module, trainer.is_global_zero)

    def on_validation_start(self, /, *args: object, **kwargs: object) -> None:
        if (trainer := _trainer_in(*args, *kwargs.values())) and trainer.state.fn != "fit":
            self._patch(trainer.lightning_module, trainer.is_global_zero)

    on_test_start = on_predict_start = on_fit_start

    def on_train_batch_end(self, /, *args: object, **kwargs: object) -> None:
        if trainer := _trainer_in(*args, *kwargs.values()):
            self._after_step(trainer.strategy.root_device, trainer.is_global_zero)

    def on_fit_end(self, /, *args: object, **kwargs: object) -> None:
        if _trainer_in(*args, *kwargs.values()):
            self._after_training()

    def on_after_setup(self, /, *args: object, **kwargs: object) -> None:
        """Fabric calls this from `setup`."""
        values = (*args, *kwargs.values())
        fabric = first_instance(values, "Fabric", *_FABRIC_PACKAGES)
        module = next((value for value in values if isinstance(value, nn.Module)), None)
        if fabric is not None and module is not None:
            self._fabric_set_up = True
            self._patch(module, fabric.is_global_zero)

    def on_after_optimizer_step(self, /, *args: object, **kwargs: object) -> None:
        """The only hook that Fabric itself calls in a step."""
        homes = [f"{package}.strategies" for package in _FABRIC_PACKAGES]
        strategy = first_instance((*args, *kwargs.values()), "Strategy", *homes)
        if strategy is None:
            return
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
