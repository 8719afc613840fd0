"""What the callback does, whichever trainer calls it. Importing this loads no trainer."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

import normswap
from normswap import machine
from normswap.reasons import Reason
from normswap.replay.hooks import outcomes
from normswap.spec import Kernel, as_kernel
from normswap.swap import patching
from normswap.swap.exclude import as_rules
from normswap.swap.reporting import Report, report

GPU = "cuda"
_PATIENCE = 20
"""Steps to wait for a smaller batch, if the first are too large to gain by replay."""


class Patcher:
    """Patches a trainer's models, and says once what came of it."""

    listener: ClassVar[Callable[[nn.Module, Report], None] | None] = None
    """Set by `normswap run`, to hear of each model when it is patched and after its first step."""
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
        replay: bool = False,
    ) -> None:
        if recompute and not fuse:
            raise ValueError("recompute=True needs fuse=True.")
        self.kernel, self.fuse, self.strict = as_kernel(kernel), fuse, strict
        self.exclude, self.recompute = as_rules(exclude), recompute
        self.replay, self._has_judged_replay, self._patience = replay, False, _PATIENCE
        self._models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._said: set[str] = set()
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        """Launchers that spawn pickle the callback, which must not take the models along."""
        return {name: value for name, value in vars(self).items() if name != "_models"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _models=weakref.WeakSet())

    def _apply(self, model: nn.Module, strict: bool) -> list[str]:
        options = self.kernel, self.fuse, self.exclude, strict, self.recompute, self.replay
        return patching.apply(model, *options, self.expects_norm)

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

    def _cache_key(self) -> str:
        """What decides how a patched model rounds, for libraries that cache its results."""
        return f"normswap {normswap.__version__} {self.kernel.value} {self.fuse} {self.exclude}"

    def _after_step(self, device: torch.device, is_main: bool) -> None:
        if self.replay and not self._has_judged_replay and is_main and device.type == GPU:
            self._judge_replay()
        if self._stepped:
            return
        self._stepped = True
        reports = [self._report(model) for model in self._models]
        entries = [entry for each in reports for entry in (*each.swapped, *each.skipped)]
        if is_main and device.type == "cpu" and (problem := machine.why_gpu_is_unusable()):
            self._warn(f"normswap: this job runs on the CPU, because {problem}.")
        expected = is_main and device.type == GPU and self.kernel is not Kernel.PYTORCH
        if expected and entries and all(entry.backend != "triton" for entry in entries):
            reasons = Counter(entry.reason or "it was not called" for entry in entries)
            why = "; ".join(f"{reason} ({count} norms)" for reason, count in reasons.most_common(3))
            self._warn(f"normswap: no norm ran on Triton in the first step: {why}.")

    def _judge_replay(self) -> None:
        """Blocks take some passes to be proved, so this may have to wait for a later step."""
        found = [outcome for model in self._models for _, _, outcome in outcomes(model)]
        if None not in found and Reason.PROVING in found:
            return
        if None not in found and Reason.NO_GAIN in found and self._patience:
            self._patience -= 1
            return
        self._has_judged_replay = True
        if None not in found:
            reasons = Counter(str(outcome) for outcome in found).most_common(3)
            why = "; ".join(f"{reason} ({count} blocks)" for reason, count in reasons)
            self._warn(f"normswap: no block was replayed: {why or Reason.NO_BLOCKS}.")

    def _report(self, model: nn.Module) -> Report:
        result = report(model)
        if Patcher.listener:
            Patcher.listener(model, result)
        return result

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=3)
