"""TRL's reference and teacher models, whose outputs a loss compares with the trained model's.

If only one side were patched, the two would round differently, and in bf16 that is enough to move
DPO's first loss away from log 2. Reward models are compared with nothing, and stay as they are.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import nn

Prepare = Callable[[Any], str]
"""Patches a trainer's models, and returns a text that stands for how, or "" if it did not."""

known_references: WeakSet[nn.Module] = WeakSet()
"""TRL does not freeze them, so nothing in such a model says that it is not to be trained."""


def reference_models(trainer: object) -> list[nn.Module]:
    """Also adds them to `known_references`."""
    teachers = getattr(trainer, "teacher_models", None)
    held = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    held += teachers.values() if isinstance(teachers, dict) else ()
    models = [model for model in held if isinstance(model, nn.Module)]
    known_references.update(models)
    return models


def call_before_references_run(trainer: object, prepare: Prepare) -> None:
    """Covers the uses that no callback hears of in time. It changes this one trainer only.

    A trainer builds its reference after the last event of `Trainer.__init__`. It may then run it
    before its own `__init__` returns, to precompute log-probabilities, or in `evaluate`.
    """
    if any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__):
        for name, wrapper in _WRAPPERS.items():
            method = getattr(trainer, name, None)
            if method and getattr(method, "func", None) is not wrapper:
                setattr(trainer, name, functools.partial(wrapper, method, trainer, prepare))


def _evaluate(
    method: Any, trainer: Any, prepare: Prepare, /, *args: object, **kwargs: object
) -> Any:
    prepare(trainer)
    return method(*args, **kwargs)


def _precompute(
    method: Any, trainer: Any, prepare: Prepare, /, dataset: Any, *args: object, **kwargs: object
) -> Any:
    """TRL caches the results on disk under a hash of the dataset and the weights.

    Patching changes neither, so a patched run would read a stock run's numbers, and the reverse.
    """
    if (how := prepare(trainer)) and hasattr(dataset, "_fingerprint"):
        key = hashlib.sha256(f"{dataset._fingerprint} {how}".encode()).hexdigest()
        dataset = dataset.select(range(len(dataset)), new_fingerprint=key)
    return method(dataset, *args, **kwargs)


_WRAPPERS = {"evaluation_loop": _evaluate, "_precompute_ref_logps": _precompute}
