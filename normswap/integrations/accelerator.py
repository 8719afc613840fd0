"""Training loops of the user's own that are built on accelerate's `Accelerator`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from normswap.integrations.hf_trainer import Hooks, calling_trainer


def attach(accelerator_class: Any, make_callback: Callable[[], Hooks]) -> None:
    """Patches each model that an accelerator is given, before it wraps or shards it."""
    callbacks: WeakKeyDictionary[Any, Hooks] = WeakKeyDictionary()

    def wrap(prepare: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(prepare)
        def patch_and_prepare(accelerator: Any, /, *args: object, **kwargs: object) -> Any:
            models = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
            # A `Trainer` prepares its models here too, but its callback may have other options.
            if models and calling_trainer() is None:
                if accelerator not in callbacks:
                    callbacks[accelerator] = make_callback()
                callbacks[accelerator]._patch_once(models, accelerator.is_main_process)
            return prepare(accelerator, *args, **kwargs)

        return patch_and_prepare

    backward = accelerator_class.backward

    @functools.wraps(backward)
    def backward_and_report(accelerator: Any, /, *args: object, **kwargs: object) -> Any:
        result = backward(accelerator, *args, **kwargs)
        if callback := callbacks.get(accelerator):
            callback._after_step(accelerator.device, accelerator.is_main_process)
        return result

    accelerator_class.backward = backward_and_report
    for name in ("prepare", "prepare_model"):
        setattr(accelerator_class, name, wrap(getattr(accelerator_class, name)))
