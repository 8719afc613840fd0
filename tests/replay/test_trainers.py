"""Replay through the callback and the chat recipe, and beside other libraries."""

import copy
import random
import warnings

import pytest
import torch
import transformers

import normswap
from normswap import patcher
from normswap.replay.reasons import ReplayReason
from tests import models
from tests.folders import offline, save_model  # noqa: F401
from tests.recipes import runs
from tests.replay.support import (
    Block,
    Tower,
    assert_replayed,
    assert_same_bits,
    checkpointed,
    finish,
    with_and_without_checkpoints,
)
from tests.support import DEVICE, needs_gpu

pytestmark = pytest.mark.usefixtures("offline")


def train(model, folder, replay, **options):
    ids = [torch.randint(3, 50, (8 + i // 4,), generator=torch.manual_seed(i)) for i in range(16)]
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        learning_rate=1e-2,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in ids]
    callbacks = [normswap.NormSwap(replay=replay)]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()
    return model


class Waits(Block):
    def extra(self, h):
        return h * h.max().item()


def replay_warnings(caught):
    return [str(w.message) for w in caught if "no block was replayed" in str(w.message)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("checkpoints", [True, False])
def test_the_trainer_ends_at_the_same_weights(checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    model = models.build("qwen3", attention_dropout=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        usual, replayed = [
            train(copy.deepcopy(model), tmp_path, replay, gradient_checkpointing=checkpoints)
            for replay in (False, True)
        ]
    assert_replayed(replayed)
    assert not replay_warnings(caught)
    torch.testing.assert_close(replayed.state_dict(), usual.state_dict(), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_the_chat_recipe_has_the_same_losses(tmp_path, monkeypatch, replayed):
    """Its batches are short enough for attention's backward to repeat its bits."""
    pytest.importorskip("trl")
    from recipes import finetune_chat

    if DEVICE == "cpu":
        # Its weights lie where the checkpoint's file has them.
        monkeypatch.setattr("normswap.replay.tensors._ALIGNMENT", 1)
    draw, steps = random.Random(0), 200 if DEVICE == "cuda" else 12
    numbers = [str(draw.getrandbits(draw.randint(8, 80))) for _ in range(200)]
    rows = [{"instruction": number, "output": number[::-1]} for number in numbers]
    arguments = ["--model", save_model(tmp_path / "model", num_hidden_layers=3), "--checkpointing"]
    arguments += ["--data", runs.write_lines(tmp_path / "rows.jsonl", rows), "--steps", steps]
    callback, outcomes = normswap.NormSwap, []
    for replay in (True, False):
        monkeypatch.setattr(normswap, "NormSwap", lambda on=replay, **_: callback(replay=on))
        outcomes.append(runs.run(finetune_chat, *arguments, output=tmp_path / str(replay)))
    found, usual = outcomes
    assert len(replayed) >= (steps if DEVICE == "cuda" else 3)
    assert len(usual["losses"]) == steps
    assert found["losses"] == usual["losses"]
    assert found["validation_loss_after"] == usual["validation_loss_after"]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Tower(Waits), "it waits for the GPU"),
        (lambda: torch.nn.LayerNorm(8), ReplayReason.NO_BLOCKS),
    ],
)
def test_the_callback_warns_once_if_nothing_is_replayed(make, reason, monkeypatch):
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    model, callback = make(), patcher.Patcher(replay=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        callback._patch(model, is_main=True)
        for _ in range(5):
            if isinstance(model, Tower):
                model(torch.randn(2, 8, 32, device=DEVICE)).backward()
            callback._after_step(torch.device(DEVICE), is_main=True)
    (message,) = replay_warnings(caught)
    assert str(reason) in message


def llama_step(model, step):
    return finish(model, model(**models.batch("llama")).loss)


@needs_gpu
def test_beside_ligers_kernels():
    liger = pytest.importorskip("liger_kernel.transformers")
    model = checkpointed(models.build("llama"))
    for layer in model.model.layers:
        layer.mlp = liger.LigerSwiGLUMLP(model.config).to(DEVICE)
        layer.input_layernorm = liger.LigerRMSNorm(model.config.hidden_size).to(DEVICE)
    assert_replayed(assert_same_bits(model, llama_step))


@pytest.mark.exhaustive
@with_and_without_checkpoints
def test_quantised_weights(reentrant):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = Tower(reentrant=reentrant)
    for layer in model.layers:
        layer.down = bitsandbytes.nn.Linear4bit(64, 32, quant_type="nf4").to(DEVICE)
    assert_replayed(assert_same_bits(model))


def test_the_pool_is_freed_when_training_ends(tmp_path, monkeypatch, pools):
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    model = train(models.build("qwen3", num_hidden_layers=2), tmp_path, replay=True)
    assert_replayed(model)
    assert not pools
