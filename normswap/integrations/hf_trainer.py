"""Hugging Face's `Trainer`, and those built on it, such as TRL's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import nn


def _ignore(*args: object, **kwargs: object) -> None:
    """Returning `None` leaves the trainer's `control` as it is."""


class Hooks:
    """The events of a `TrainerCallback`, for a `Patcher`.

    The trainer calls them by name, so there is no need to import transformers for a base class.
    """

    _models: WeakSet[nn.Module]
    _patch: Callable[..., None]
    _after_step: Callable[..., None]

    def on_init_end(
        self, args: object, state: Any, control: object, model: nn.Module, **_: object
    ) -> None:
        """No event comes before `evaluate` or `predict` but this one."""
        self._patch(model, state.is_world_process_zero)

    # `train` calls `model_init` again, and the user may have added layers since.
    on_train_begin = on_init_end

    def on_step_end(self, args: Any, state: Any, control: object, **_: object) -> None:
        self._after_step(args.device, state.is_world_process_zero)

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        """Lightning has a hook of this name too, with other arguments."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        """The other events, of which transformers adds one now and then."""
        loaded = sys.modules.get("transformers.trainer_callback")
        if loaded and name.startswith("on_") and hasattr(loaded.TrainerCallback, name):
            return _ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def attach(trainer_class: type, make_callback: Callable[[], Hooks]) -> None:
    """Gives every trainer a callback, and patches its reference model, which no callback sees.

    A subclass builds that model after `Trainer.__init__`, so this waits until the trainer is used.
    """

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def with_callback(trainer: Any, *args: object, **kwargs: object) -> Any:
            callbacks = trainer.callback_handler.callbacks
            callback = next((each for each in callbacks if isinstance(each, Hooks)), None)
            if callback is None:
                trainer.add_callback(callback := make_callback())
            for model in (trainer.model, getattr(trainer, "ref_model", None)):
                if isinstance(model, nn.Module) and model not in callback._models:
                    callback._patch(model, trainer.is_world_process_zero())
            return method(trainer, *args, **kwargs)

        return with_callback

    for name in ("train", "evaluate", "predict"):
        setattr(trainer_class, name, wrap(getattr(trainer_class, name)))
