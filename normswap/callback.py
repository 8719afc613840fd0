"""The callback for Lightning, Fabric and Hugging Face's `Trainer`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from normswap.integrations import hf_trainer, lightning
from normswap.patcher import Patcher

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = lightning.callback_class()


class NormSwap(Patcher, hf_trainer.Hooks, lightning.Hooks, _Callback):
    """Calls `normswap.patch` on the model of a Lightning or Hugging Face `Trainer`, or of `Fabric`.

    It takes the arguments of `patch`, and adds nothing to checkpoints. In TRL, it patches the
    reference model too.
    """
