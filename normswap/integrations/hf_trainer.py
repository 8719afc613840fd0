"""Hugging Face's `Trainer`, and those built on it, such as TRL's."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from normswap.integrations import hf_walks, trl
from normswap.integrations.arguments import first_instance, ignore

_EVENTS = "transformers.trainer_callback"


class Hooks:
    """The events of a `TrainerCallback`, for a `Patcher`.

    The trainer calls them by name, so there is no need to import transformers for a base class.
    They take any arguments, because a loop on Fabric may call hooks of the same names.
    """

    options: Any
    _patch: Callable[..., None]
    _patch_once: Callable[..., None]
    _pair: Callable[..., None]
    _after_step: Callable[..., None]
    _after_evaluation: Callable[[], None]
    _after_training: Callable[[], None]
    _cache_key: Callable[[], str]

    def on_init_end(self, /, *args: object, **kwargs: object) -> None:
        """No event comes before `evaluate` or `predict` but this one."""
        state, model = _state_in(*args, *kwargs.values()), kwargs.get("model")
        if state is None or not isinstance(model, nn.Module):
            return
        self._patch(model, state.is_world_process_zero)
        if (trainer := _trainer_of(state)) is not None:
            for reference in trl.reference_models(trainer):
                self._patch(reference, state.is_world_process_zero)
                self._pair(model, reference)
            trl.call_before_references_run(trainer, _prepare)

    def on_train_begin(self, /, *args: object, **kwargs: object) -> None:
        """`train` calls `model_init` again, and the user may have added layers since."""
        Hooks.on_init_end(self, *args, **kwargs)
        if self.options.turns_on(None) and (trainer := _trainer_of(*args, *kwargs.values())):
            hf_walks.install(trainer)

    def on_train_end(self, /, *args: object, **kwargs: object) -> None:
        if trainer := _trainer_of(*args, *kwargs.values()):
            hf_walks.remove(trainer)
            self._after_training()

    def on_step_end(self, /, *args: object, **kwargs: object) -> None:
        values = (*args, *kwargs.values())
        settings = first_instance(values, "TrainingArguments", "transformers.training_args")
        if settings is not None and (state := _state_in(*values)) is not None:
            self._after_step(settings.device, state.is_world_process_zero)

    def on_evaluate(self, /, *args: object, **kwargs: object) -> None:
        self._after_evaluation()

    on_predict = on_evaluate

    def __getattr__(self, name: str) -> Callable[..., None]:
        """The other events, of which transformers adds one now and then."""
        loaded = sys.modules.get(_EVENTS)
        if loaded and name.startswith("on_") and hasattr(loaded.TrainerCallback, name):
            return ignore
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


def _state_in(*values: object) -> Any:
    return first_instance(values, "TrainerState", _EVENTS)


def _trainer_of(*values: object) -> Any:
    """The calling trainer, if its state is among an event's arguments."""
    trainer, state = calling_trainer(), _state_in(*values)
    return trainer if state is not None and getattr(trainer, "state", None) is state else None


def calling_trainer() -> Any:
    """The trainer whose method has led to this call, or `None`. No event passes it."""
    return first_instance(_callers(), "Trainer", "transformers.trainer")


def _callers() -> Iterator[object]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


def _prepare(trainer: Any, make_callback: Callable[[], Hooks] | None = None) -> str:
    """A `trl.Prepare`. It looks the callback up each time, as the user may have removed it."""
    callbacks = trainer.callback_handler.callbacks
    callback = next((each for each in callbacks if isinstance(each, Hooks)), None)
    if callback is None:
        if make_callback is None:
            return ""
        trainer.add_callback(callback := make_callback())
    models = [trainer.model, *trl.reference_models(trainer)]
    callback._patch_once(models, trainer.is_world_process_zero())
    return callback._cache_key()


def attach(trainer_class: Any, make_callback: Callable[[], Hooks]) -> None:
    """Gives every trainer a callback when it first runs a model, unless it has one by then."""
    prepare = functools.partial(_prepare, make_callback=make_callback)
    initialize = trainer_class.__init__

    @functools.wraps(initialize)
    def initialize_and_watch(trainer: Any, /, *args: object, **kwargs: object) -> None:
        initialize(trainer, *args, **kwargs)
        trl.call_before_references_run(trainer, prepare)

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def with_callback(trainer: Any, /, *args: object, **kwargs: object) -> Any:
            prepare(trainer)
            return method(trainer, *args, **kwargs)

        return with_callback

    trainer_class.__init__ = initialize_and_watch
    for name in ("train", "evaluate", "predict"):
        setattr(trainer_class, name, wrap(getattr(trainer_class, name)))
