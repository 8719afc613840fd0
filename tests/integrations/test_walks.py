"""The traversals that the callback spares the Trainer, each beside a stock Trainer."""

import copy
import pickle
import types

import pytest
import torch
import transformers
from torch import nn

import normswap
from tests.models import build
from tests.support import DEVICE

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 35).view(4, 8).tolist()]
METHODS = {"train", "num_parameters", "parameters"}


def make(tmp_path, callbacks, lora=False, trainer_class=transformers.Trainer):
    transformers.set_seed(0)
    model = build("qwen3", tie_word_embeddings=True)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    arguments = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=4,
        per_device_train_batch_size=2,
        optim="sgd",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    return trainer_class(model, arguments, train_dataset=ROWS, callbacks=callbacks)


class AfterStep(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, model, **kwargs):
        self.action(model, state.global_step)


def mlp(model):
    return next(module for name, module in model.named_modules() if name.endswith("1.mlp"))


def counting_train(self, mode=True):
    self.calls = getattr(self, "calls", 0) + 1
    return nn.Module.train(self, mode)


class Counting(nn.Identity):
    train = counting_train


def give_a_class_with_train(model):
    module = mlp(model).act_fn
    module.__class__ = type("Counted", (type(module),), {"train": counting_train})


def keep_frozen(model):
    def train(mode=True):
        type(model).train(model, mode)
        mlp(model).eval()

    model.train = train


def untie(model):
    head = model.get_output_embeddings()
    head.weight = nn.Parameter(head.weight.detach().clone())


def resize(model):
    mlp(model).spare.data = torch.zeros(9, device=DEVICE)


CHANGES = {
    "nothing": lambda model: None,
    "eval": lambda model: model.eval(),
    "eval of a leaf": lambda model: mlp(model).act_fn.eval(),
    "added module": lambda model: mlp(model).add_module("extra", nn.Linear(3, 3).eval()),
    "replaced module": lambda model: setattr(mlp(model), "act_fn", nn.PReLU(device=DEVICE).eval()),
    "added override": lambda model: mlp(model).add_module("extra", Counting()),
    "changed class": give_a_class_with_train,
    "train of a leaf": lambda model: setattr(
        mlp(model), "train", types.MethodType(counting_train, mlp(model))
    ),
    "train of the model": keep_frozen,
    "own count": lambda model: setattr(model, "num_parameters", lambda **_: 7),
    "frozen": lambda model: mlp(model).requires_grad_(False),
    "removed parameter": lambda model: delattr(mlp(model), "spare"),
    "resized parameter": resize,
    "untied": untie,
    "filled in bulk": lambda model: mlp(model).act_fn._modules.update({"new": nn.PReLU().eval()}),
    "another table": lambda model: vars(mlp(model)).update(_parameters={}),
    "scripted": lambda model: mlp(model).add_module("extra", torch.jit.script(nn.PReLU().eval())),
}


def observe(tmp_path, callbacks, change, **options):
    seen = []

    def note(model, *_):
        for module in model.modules():
            seen.append((module.training, vars(module).get("calls"), METHODS & set(vars(module))))

    def after_step(model, step):
        note(model)
        if step == 1:
            trainer.evaluate(ROWS[:1])
        if step == 2:
            change(model)

    trainer = make(tmp_path, [*callbacks, AfterStep(after_step)], **options)
    mlp(trainer.model).spare = nn.Parameter(torch.zeros(5, device=DEVICE))
    trainer.model.register_forward_pre_hook(note)
    trainer.train()
    note(trainer.model_wrapped)
    norms = [row["grad_norm"] for row in trainer.state.log_history if "grad_norm" in row]
    return seen, trainer.state.total_flos, norms


def compare(tmp_path, change, **options):
    *expected, expected_norms = observe(tmp_path, [], change, **options)
    *actual, norms = observe(tmp_path, [normswap.NormSwap()], change, **options)
    assert actual == expected
    assert norms == pytest.approx(expected_norms, rel=1e-4)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_the_middle_of_a_run(name, tmp_path):
    compare(tmp_path, CHANGES[name])


@pytest.mark.parametrize("name", ["eval of a leaf", "added module", "own count"])
def test_a_change_under_peft(name, tmp_path):
    compare(tmp_path, CHANGES[name], lora=True)


class OwnFlops(transformers.Trainer):
    def floating_point_ops(self, inputs):
        return super().floating_point_ops(inputs) + self.model.num_parameters(only_trainable=True)


class NeverCallsTrain(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        context, inputs = self._prepare_context_parallel_inputs(model, inputs)
        with context():
            loss = self.compute_loss(model, self._prepare_inputs(inputs))
            self.accelerator.backward(loss)
        return loss.detach()


class Wrapper(nn.Module):
    """Like DDP, it holds the model and overrides `train`."""

    train = counting_train

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        return self.module(**inputs)


class Wraps(transformers.Trainer):
    def _wrap_model(self, model, training=True, dataloader=None):
        return Wrapper(model) if training else model


@pytest.mark.parametrize("trainer_class", [OwnFlops, NeverCallsTrain, Wraps])
def test_a_trainer_with_methods_of_its_own(trainer_class, tmp_path):
    compare(tmp_path, CHANGES["frozen"], trainer_class=trainer_class)


@pytest.mark.parametrize(
    ("options", "is_on"), [({}, True), ({"fuse": False}, False), ({"kernel": "pytorch"}, False)]
)
def test_only_zero_grad_still_traverses_the_layers(options, is_on, tmp_path, monkeypatch):
    visits, steps = [], []

    def record(name):
        method = getattr(nn.Module, name)

        def recorded(self, *args, **kwargs):
            visits.extend([name] if self is watched else [])
            return method(self, *args, **kwargs)

        monkeypatch.setattr(nn.Module, name, recorded)

    def after_step(model, step):
        steps.append(sorted(visits))
        visits.clear()

    callbacks = [normswap.NormSwap(unpad=False, **options), AfterStep(after_step)]
    trainer = make(tmp_path, callbacks, lora=True)
    watched = mlp(trainer.model)
    record("children")  # `train` calls it.
    record("named_modules")
    for _ in range(2):
        trainer.train()
        assert steps[-1] == (["named_modules"] if is_on else ["children"] + ["named_modules"] * 4)
        assert not any(callable(getattr(type(trainer), name, None)) for name in vars(trainer))


def test_copies_taken_during_training_are_independent(tmp_path):
    copies = []

    def take(model, step):
        copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])

    (trainer := make(tmp_path, [normswap.NormSwap(), AfterStep(take)])).train()
    for each in copies:
        assert not any(METHODS & set(vars(module)) for module in each.modules())
        assert not any(module.training for module in each.eval().modules())
    assert len(copies) == 8
    assert all(module.training for module in trainer.model.modules())


@pytest.mark.parametrize("method", ["train", "forward"])
def test_an_exception_leaves_the_model_clean_and_the_trainer_usable(method, tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def arm(model, step):
        monkeypatch.setattr(type(model.model), method, interrupt)

    trainer = make(tmp_path, [normswap.NormSwap(), armer := AfterStep(arm)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not any(METHODS & set(vars(module)) for module in trainer.model.modules())
    monkeypatch.undo()
    trainer.remove_callback(armer)
    trainer.train()
    assert trainer.state.global_step == 4
    assert "floating_point_ops" not in vars(trainer)
