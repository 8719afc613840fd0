"""The Lightning callback."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from normswap.spec import Kernel, as_kernel
from normswap.swap import patching
from normswap.swap.exclude import as_rules
from normswap.swap.reporting import report


def _callback_classes() -> tuple[type, ...]:
    """Lightning has two import names, and each one's CLI accepts only its own `Callback`."""
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(ImportError):
            found.append(importlib.import_module(package).Callback)
    if not found:
        raise ImportError("normswap.NormSwap needs Lightning: pip install lightning")
    return tuple(dict.fromkeys(found))


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", _callback_classes(), {})


class NormSwap(_Callback):
    """Calls `normswap.patch` on the model of a Lightning `Trainer` or of `Fabric`.

    It takes the arguments of `patch`, and adds nothing to checkpoints.
    """

    def __init__(
        self,
        *,
        kernel: str | Kernel = "auto",
        fuse: bool = True,
        exclude: str | type | Sequence[str | type] = (),
        strict: bool = False,
    ) -> None:
        self.kernel, self.fuse, self.strict = as_kernel(kernel), fuse, strict
        self.exclude = as_rules(exclude)
        self._announced = ""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A model built in `configure_model` does not exist yet, so complaints wait.
        if not self.strict:
            patching.apply(pl_module, self.kernel, self.fuse, self.exclude, strict=False)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._patch(pl_module, trainer.is_global_zero)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._patch(pl_module, trainer.is_global_zero)

    on_test_start = on_predict_start = on_fit_start

    def on_after_setup(self, fabric: Any, module: nn.Module) -> None:
        """Fabric's hook."""
        self._patch(module, fabric.is_global_zero)

    def _patch(self, model: nn.Module, is_global_zero: bool) -> None:
        complaints = patching.apply(model, self.kernel, self.fuse, self.exclude, self.strict)
        if is_global_zero and (summary := report(model).summary) != self._announced:
            self._announced = summary
            patching.logger.info(summary)
            for complaint in complaints:
                warnings.warn(complaint, stacklevel=2)
