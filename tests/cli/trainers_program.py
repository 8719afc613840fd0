"""A program that knows nothing of normswap. It prints what each trainer made of its models."""

import json
import sys

import torch
import transformers

folder, output = sys.argv[1:]
ids = torch.arange(3, 35).view(4, 8)
results = {}


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def note(name, loss, model):
    from tests.models import backends

    results[name] = {"loss": float(loss), "backends": sorted(backends(model))}


model = load()
arguments = transformers.TrainingArguments(output, report_to=[], dataloader_pin_memory=False)
metrics = transformers.Trainer(model, arguments).evaluate(
    [{"input_ids": i, "labels": i} for i in ids]
)
note("hugging face", metrics["eval_loss"], model)
assert not {"lightning", "pytorch_lightning"} & set(sys.modules)

import lightning  # noqa: E402
import pytorch_lightning  # noqa: E402

for package in (lightning, pytorch_lightning):

    class Module(package.LightningModule):
        def predict_step(self, ids):
            return self.model(ids, labels=ids).loss

    module = Module()
    module.model = load()
    (loss,) = package.Trainer(devices=1, barebones=True).predict(module, iter([ids]))
    note(package.__name__, loss, module)

for method in ("setup", "setup_module"):
    fabric = lightning.Fabric(devices=1)
    model = getattr(fabric, method)(load())
    note(method, model(fabric.to_device(ids), labels=fabric.to_device(ids)).loss.item(), model)

print(json.dumps(results))
