"""TRL's trainers, as they set a job up: their blocks are replayed, and end at the same weights."""

import peft
import pytest
import torch
import transformers

import normswap
from normswap import patcher
from tests.folders import offline, save_model  # noqa: F401
from tests.replay.support import assert_replayed
from tests.support import DEVICE

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
pytestmark = [pytest.mark.usefixtures("offline"), pytest.mark.exhaustive]

WORDS = [f"{n:03}" for n in range(100, 1000, 57)]


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def sft(model, settings, **options):
    rows = datasets.Dataset.from_list([{"prompt": w, "completion": w[::-1]} for w in WORDS])
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=rows, **options)


def dpo(model, settings, **options):
    rows = [{"prompt": w, "chosen": w[::-1], "rejected": "abc"} for w in WORDS]
    rows = datasets.Dataset.from_list(rows)
    return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=rows, **options)


def grpo(model, settings, **options):
    rows = datasets.Dataset.from_list([{"prompt": w} for w in WORDS])
    sampling = {"max_completion_length": 3, "generation_kwargs": {"min_new_tokens": 3}}
    config = trl.GRPOConfig(num_generations=2, beta=0.1, **sampling, **settings)
    return trl.GRPOTrainer(model, reward, config, train_dataset=rows, **options)


def load(folder, kind):
    options = {"device_map": {"": DEVICE}}
    if kind == "qlora":
        pytest.importorskip("bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("make", "kind", "checkpoints"),
    [
        (sft, "full", True),
        (sft, "lora", False),
        (sft, "qlora", True),
        (dpo, "full", False),
        (dpo, "lora", True),
        (grpo, "full", False),
        (grpo, "lora", True),
    ],
)
def test_a_trainer_ends_at_the_same_weights(make, kind, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    if DEVICE == "cpu":
        # Its weights lie where the checkpoint's file has them.
        monkeypatch.setattr("normswap.replay.tensors._ALIGNMENT", 1)
    folder, weights = save_model(tmp_path / "model", num_hidden_layers=2), []
    settings = {
        "output_dir": tmp_path,
        "per_device_train_batch_size": 2,
        "gradient_checkpointing": checkpoints,
        "max_steps": 6,
        "learning_rate": 1e-2,
        "use_cpu": DEVICE == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    for replay in (False, True):
        transformers.set_seed(0)
        lora = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1)
        trainer = make(
            load(folder, kind),
            settings,
            peft_config=None if kind == "full" else lora,
            callbacks=[normswap.NormSwap(replay=replay)],
        )
        trainer.train()
        weights.append(trainer.model.state_dict())
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=0)
    assert_replayed(trainer.model)
