"""Beside Liger-Kernel: we keep the norms, and it keeps its loss, its MLP and its rotation."""

import functools
from types import MethodType

import accelerate
import pytest
import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3

import normswap
from tests.folders import offline  # noqa: F401
from tests.integrations.neighbours import (  # noqa: F401
    IDS,
    folder,
    inputs,
    liger,
    load,
    on_triton,
    ran,
)
from tests.models import assert_same_step
from tests.support import DEVICE, randn, randomize

pytestmark = pytest.mark.usefixtures("offline")

THEIR_NORM = "LigerRMSNormFunction"
THEIR_LOSS = "LigerFusedLinearCrossEntropyFunction"
THEIR_OTHERS = {"LigerRopeFunction", "LigerSiLUMulFunction", THEIR_LOSS}
either_order = pytest.mark.parametrize("when", ["before", "after"])


@pytest.fixture
def apply(liger, monkeypatch):  # noqa: F811
    """Liger's patch for Qwen3. What it replaces for the whole process is put back afterwards."""
    for name in ("apply_rotary_pos_emb", "Qwen3RMSNorm", "Qwen3MLP"):
        monkeypatch.setattr(modeling_qwen3, name, getattr(modeling_qwen3, name))
    head = modeling_qwen3.Qwen3ForCausalLM
    monkeypatch.setattr(head, "forward", head.forward)
    return liger.apply_liger_kernel_to_qwen3


@pytest.fixture
def fresh(folder):  # noqa: F811
    return lambda: load(folder).to(DEVICE).train()


def beside_liger(fresh, apply, when, **options):
    """A model with both patches, and one with Liger's alone."""
    model, stock = fresh(), fresh()
    if when == "before":
        ran(normswap.patch(model, kernel="triton", **options))
    apply(model=model)
    apply(model=stock)
    if when == "after":
        normswap.patch(model, kernel="triton", **options)
    return model, stock


def theirs(names):
    return {name: count for name, count in names.items() if name.startswith("Liger")}


@either_order
def test_instance_patches_across_modes_and_moves(when, fresh, apply):
    model, stock = beside_liger(fresh, apply, when, strict=True, replay=False)
    assert theirs(ran(stock)) == {THEIR_NORM: 5, **dict.fromkeys(THEIR_OTHERS, 1)}
    for change in (lambda m: m, lambda m: m.eval(), lambda m: m.cpu().train().to(DEVICE)):
        assert_same_step(change(model), change(stock), inputs())
        assert on_triton(model) == {"norm": 5, "add": 1}
    assert set(theirs(ran(model))) == THEIR_OTHERS
    reasons = {entry.computes: entry.reason for entry in normswap.report(model).sites}
    assert "Liger" in reasons["gated activation"]
    assert ran(normswap.unpatch(model)) == ran(stock)


@either_order
def test_exclude_leaves_a_norm_to_liger(when, fresh, apply):
    model, stock = beside_liger(fresh, apply, when, exclude="k_norm")
    assert_same_step(model, stock, inputs())
    assert (ran(model)[THEIR_NORM], on_triton(model)["norm"]) == (1, 4)


@either_order
def test_under_accelerates_hooks(when, fresh, apply):
    (model, stock), calls = beside_liger(fresh, apply, "neither"), []

    class Hook(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            calls.append(module)
            return output

    if when == "before":
        normswap.patch(model, kernel="triton", strict=True)
    for module in model.model.modules():
        accelerate.hooks.add_hook_to_module(module, Hook())
    if when == "after":
        normswap.patch(model, kernel="triton", strict=True)
    assert_same_step(model, stock, inputs())
    assert (set(theirs(ran(model))), on_triton(model)["norm"]) == (THEIR_OTHERS, 5)
    assert ran(normswap.unpatch(model)) == ran(stock)
    assert calls.count(model.model.norm) == 3


def test_a_model_built_from_ligers_classes(fresh, apply, liger):  # noqa: F811
    apply()
    model, stock = normswap.patch(fresh(), kernel="triton", strict=True), fresh()
    assert isinstance(model.model.norm, liger.LigerRMSNorm)
    assert_same_step(model, stock, inputs())
    assert set(theirs(ran(model))) == THEIR_OTHERS
    assert on_triton(model) == {"norm": 5, "add": 1}
    assert ran(normswap.unpatch(model)) == ran(stock)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LigerRMSNorm", {"in_place": False}),
        ("LigerRMSNorm", {"in_place": False, "elementwise_affine": False}),
        ("LigerRMSNorm", {"in_place": False, "offset": 1.0, "casting_mode": "gemma"}),
        ("LigerLayerNorm", {"bias": True}),
    ],
)
def test_ligers_norm_classes_keep_their_values(name, options, liger):  # noqa: F811
    norm = randomize(getattr(liger, name)(32, eps=0.1, **options)).to(DEVICE)
    x, dy = randn(3, 5, 32).requires_grad_(), randn(3, 5, 32)

    def results():
        return (y := norm(x)), torch.autograd.grad(y, (x, *norm.parameters()), dy)

    expected = results()
    normswap.patch(norm, kernel="triton", strict=True)
    torch.testing.assert_close(results(), expected)
    assert on_triton(norm) == {"norm": 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("how", "config"), [("callback", {}), ("patch", {"rope": False, "swiglu": False})]
)
def test_use_liger_kernel_in_the_trainer(how, config, fresh, apply, tmp_path):
    arguments = transformers.TrainingArguments(
        tmp_path,
        use_liger_kernel=True,
        liger_kernel_config=config,
        max_steps=2,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="no",
        report_to=[],
        dataloader_pin_memory=False,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]
    stock, ours = [transformers.Trainer(fresh(), arguments, train_dataset=rows) for _ in range(2)]
    if how == "patch":
        normswap.patch(ours, kernel="triton", strict=True)
    else:
        ours.add_callback(normswap.NormSwap(kernel="triton", strict=True))
    results = [(each.train().training_loss, each.model.state_dict()) for each in (ours, stock)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    sites = {"rotary embedding": 1, "gated activation": 1} if config else {}
    assert on_triton(ours) == {"norm": 5, "add": 1, **sites}
    assert set(theirs(ran(ours.model))) == ({THEIR_LOSS} if config else THEIR_OTHERS)
    assert ran(stock.model)[THEIR_NORM] == 5


def doubled(self, x):
    return 2 * x


@pytest.mark.parametrize(
    ("when", "form"), [("before", "method"), ("after", "partial"), ("after", "beneath a hook")]
)
def test_anybody_elses_forward_stays_and_the_report_names_its_owner(when, form, fresh):
    model, stock = fresh(), fresh()
    if when == "before":
        normswap.patch(model, kernel="triton")
    for norm in (model.model.norm, stock.model.norm):
        norm.forward = (functools.partial if form == "partial" else MethodType)(doubled, norm)
        if form == "beneath a hook":
            accelerate.hooks.add_hook_to_module(norm, accelerate.hooks.ModelHook())
    if when == "after":
        normswap.patch(model, kernel="triton")
    assert_same_step(model, stock, inputs())
    (entry,) = normswap.report(model).skipped
    assert entry.name == "model.norm"
    assert f"from {__name__}; remove it" in entry.reason
    assert on_triton(model)["norm"] == 4
    assert ran(normswap.unpatch(model)) == ran(stock)
