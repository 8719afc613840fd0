"""What the callback does, whichever trainer calls it. Importing this loads no trainer."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

import normswap
from normswap import machine
from normswap.patched.options import Options
from normswap.reasons import commonest
from normswap.spec import Kernel
from normswap.swap import patching
from normswap.swap.features import FEATURES
from normswap.swap.reporting import Report, report

GPU = "cuda"


class Patcher:
    """Patches a trainer's models, and says once what came of it."""

    listener: ClassVar[Callable[[nn.Module, Report], None] | None] = None
    """Set by `normswap run`, to hear of a model when patched, evaluated and at steps 1, 2, 4..."""
    expects_norm: ClassVar[bool] = True
    """Whether a model without a norm to swap is a cause for complaint."""

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        fuse: bool = True,
        exclude: str | type | Sequence[str | type] = (),
        strict: bool = False,
        recompute: bool = False,
        replay: bool | None = None,
        unpad: bool | None = None,
    ) -> None:
        flags = {"fuse": fuse, "strict": strict, "recompute": recompute, "replay": replay}
        self.options = Options.parse(kernel, exclude, unpad=unpad, **flags)
        self._unjudged = list(range(len(FEATURES)))
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._said: set[str] = set()
        self._steps = 0

    def __getstate__(self) -> dict[str, Any]:
        """Launchers that spawn pickle the callback, which must not take the models along."""
        return {name: value for name, value in vars(self).items() if name != "_models"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "options" not in state:
            # Earlier releases kept each argument as an attribute.
            names = state.keys() & {"kernel", "fuse", "exclude", "strict", "recompute", "replay"}
            Patcher.__init__(self, **{name: state.pop(name) for name in names})
        vars(self).update(state, _models=weakref.WeakSet())

    @property
    def strict(self) -> bool:
        return self.options.strict

    def _apply(self, model: nn.Module, strict: bool) -> list[str]:
        options = dataclasses.replace(self.options, strict=strict)
        return patching.apply(model, options, self.expects_norm)

    def _patch(self, model: nn.Module, is_main: bool) -> None:
        complaints = self._apply(model, self.strict)
        self._models.add(model)
        summary = self._report(model).summary
        if is_main:
            if summary not in self._said:
                self._said.add(summary)
                patching.logger.info(summary)
            for complaint in complaints:
                self._warn(complaint)

    def _patch_once(self, models: Sequence[nn.Module], is_main: bool) -> None:
        """If one of them is new, all are patched, so that they round alike."""
        if any(model not in self._models for model in models):
            for model in models:
                self._patch(model, is_main)
            self._pair(*models)

    def _pair(self, model: nn.Module, *references: nn.Module) -> None:
        for feature, reference in itertools.product(FEATURES, references):
            feature.pair(model, reference)

    def _cache_key(self) -> str:
        """What decides how a patched model rounds, for libraries that cache its results."""
        kernel, fuse, exclude = self.options.kernel, self.options.fuse, self.options.exclude
        return f"normswap {normswap.__version__} {kernel.value} {fuse} {exclude}"

    def _after_step(self, device: torch.device, is_main: bool) -> None:
        self._steps += 1
        if is_main:
            self._warn_of_idle_features(device)
        # Replay and unpadding take some steps to start, so the listener hears of later ones too.
        is_due = self._steps.bit_count() == 1 if Patcher.listener else self._steps == 1
        reports = [self._report(model) for model in self._models] if is_due else []
        if self._steps > 1:
            return
        entries = [entry for each in reports for entry in (*each.swapped, *each.skipped)]
        if is_main and device.type == "cpu" and (problem := machine.why_gpu_is_unusable()):
            self._warn(f"normswap: this job runs on the CPU, because {problem}.")
        expected = is_main and device.type == GPU and self.options.kernel is not Kernel.PYTORCH
        if expected and entries and all(entry.backend != "triton" for entry in entries):
            why = commonest([entry.reason or "it was not called" for entry in entries], "norms")
            self._warn(f"normswap: no norm ran on Triton in the first step: {why}.")

    def _after_evaluation(self) -> None:
        """Once there has been a training step, the listener keeps the report of that."""
        if Patcher.listener and not self._steps:
            for model in self._models:
                self._report(model)

    def _after_training(self) -> None:
        for model in self._models:
            for feature, module in itertools.product(FEATURES, model.modules()):
                feature.release(module)

    def _warn_of_idle_features(self, device: torch.device) -> None:
        """A feature may take some steps to warm up, so each is asked until it can tell."""
        for i in list(self._unjudged):
            feature, models = FEATURES[i], list(self._models)
            can_run = device.type == GPU or not feature.needs_gpu
            why = feature.why_idle(models, self.options, self._steps) if can_run else ""
            if why is not None:
                self._unjudged.remove(i)
            if why:
                self._warn(f"normswap: {why}.")

    def _report(self, model: nn.Module) -> Report:
        result = report(model)
        if Patcher.listener:
            Patcher.listener(model, result)
        return result

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=3)
