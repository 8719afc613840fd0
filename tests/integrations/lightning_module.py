"""A small LightningModule for the tests, and a script that trains it on two CPU ranks."""

import os
import signal
import sys

import lightning.pytorch
import torch
from torch.utils.data import DataLoader

import normswap
from tests.models import backends, build

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    def __init__(self, lazy: bool = False, die_at: int = -1):
        super().__init__()
        self.model, self.die_at = None, die_at
        if not lazy:
            self.configure_model()

    def configure_model(self):
        if self.model is None:
            torch.manual_seed(0)
            self.model = build("llama", device="cpu").train()

    def training_step(self, ids):
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.model(ids, labels=ids).loss

    def validation_step(self, ids):
        self.log("loss", self.model(ids, labels=ids).loss)

    test_step = validation_step

    def predict_step(self, ids):
        return self.model(ids).logits

    def train_dataloader(self):
        return DataLoader(torch.arange(3, 35).view(4, 8), batch_size=4)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Module(Steps, lightning.pytorch.LightningModule):
    pass


class RanOnTriton(lightning.pytorch.Callback):
    def on_train_end(self, trainer, module):
        assert backends(module) == {"triton"}


if __name__ == "__main__":
    callbacks = [normswap.NormSwap(kernel="triton"), RanOnTriton()]
    if sys.argv[1] == "ddp_spawn":
        modules = [normswap.patch(Module()), Module()]
        for module, used in zip(modules, (callbacks, []), strict=True):
            options = {"strategy": "ddp_spawn", "devices": 2, "enable_checkpointing": False}
            lightning.Trainer(
                callbacks=used, max_steps=2, limit_val_batches=0, **options, **QUIET
            ).fit(module)
        assert not torch.equal(modules[0].model.lm_head.weight, Module().model.lm_head.weight)
        torch.testing.assert_close(*[module.state_dict() for module in modules])
    else:
        trainer = lightning.Trainer(
            callbacks=callbacks, max_steps=4, default_root_dir=sys.argv[1], **QUIET
        )
        trainer.fit(Module(die_at=2))
