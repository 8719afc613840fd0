"""TRL's reference models under the callback.

Before the first update the policy and its reference are one function, so what a loss makes of
their difference is known exactly. In bf16 it shows if only one of them is patched.
"""

import gc
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
import transformers

import normswap
from tests.folders import CHAT_TEMPLATE, offline, tokenizer  # noqa: F401
from tests.models import backends, build
from tests.support import randomize

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("offline")

LOG_2 = torch.tensor(math.log(2)).item()
PAIRS = {"prompt": ["say:"] * 2, "chosen": ["one", "two and a"], "rejected": ["three", "four!"]}
PROMPTS = {"prompt": ["say:", "tell:"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    randomize(build("qwen3", device="cpu", num_hidden_layers=1)).bfloat16().save_pretrained(folder)
    tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def settings(tmp_path):
    return {
        "output_dir": str(tmp_path),
        "max_steps": 1,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def callbacks():
    return [normswap.NormSwap(kernel="triton")]


def first_step(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def dpo(folder, settings, callbacks, data=None, **models):
    data = data or datasets.Dataset.from_dict(PAIRS)
    arguments = trl.DPOConfig(**settings)
    return trl.DPOTrainer(
        load(folder), args=arguments, train_dataset=data, callbacks=callbacks, **models
    )


def assert_no_preference(row, prefix=""):
    rewards = [row[f"{prefix}rewards/{name}"] for name in ("chosen", "rejected")]
    assert (row[f"{prefix}loss"], rewards) == (LOG_2, [0, 0])


@pytest.mark.exhaustive
def test_the_model_tells_a_patched_side_from_a_stock_one(folder, settings):
    """Without this, the other tests could pass with the reference left out."""
    assert_no_preference(first_step(dpo(folder, settings, [])))
    trainer = dpo(folder, settings, [])
    normswap.patch(trainer.model, kernel="triton")
    assert first_step(trainer)["loss"] != LOG_2


QUICK = [("train", False, "built"), ("evaluate", False, "built"), ("evaluate", True, "given")]


@pytest.mark.parametrize(
    ("stage", "precomputes", "reference"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.exhaustive)
        for case in itertools.product(
            ["train", "evaluate"], [False, True], ["built", "given", "lora"]
        )
    ],
)
def test_dpos_first_loss_is_log_2(stage, precomputes, reference, folder, settings):
    models = {"ref_model": load(folder)} if reference == "given" else {}
    if reference == "lora":
        models["peft_config"] = pytest.importorskip("peft").LoraConfig(target_modules="all-linear")
    trainer = dpo(
        folder, settings | {"precompute_ref_log_probs": precomputes}, callbacks(), **models
    )
    if stage == "train":
        assert_no_preference(first_step(trainer))
    else:
        assert_no_preference(trainer.evaluate(datasets.Dataset.from_dict(PAIRS)), "eval_")
    assert backends(trainer.model) == {"triton"}


def test_patched_and_stock_runs_do_not_read_each_others_cached_log_probs(
    folder, settings, tmp_path, monkeypatch
):
    # Before 1.14.2, TRL hashes the weights on the spot, so no attribute reaches its key.
    fixed = property(lambda _: "weights", lambda *_: None)
    monkeypatch.setattr(trl.DPOTrainer, "_precompute_model_hash", fixed, raising=False)
    datasets.Dataset.from_dict(PAIRS).save_to_disk(path := str(tmp_path / "data"))
    settings["precompute_ref_log_probs"] = True
    for given in ([], callbacks(), [], [normswap.NormSwap(kernel="triton", exclude="mlp")]):
        trainer = dpo(folder, settings, given, datasets.load_from_disk(path))
        assert_no_preference(trainer.evaluate(datasets.load_from_disk(path)), "eval_")


@pytest.mark.exhaustive
def test_a_callback_that_is_added_later_reaches_the_reference(folder, settings):
    trainer = dpo(folder, settings, [])
    trainer.add_callback(*callbacks())
    assert_no_preference(first_step(trainer))
    assert backends(trainer.ref_model) == {"triton"}


@pytest.mark.parametrize("name", ["GRPO", pytest.param("RLOO", marks=pytest.mark.exhaustive)])
def test_online_trainers_start_with_no_divergence(name, folder, settings):
    options = {"beta": 0.1, "num_generations": 2, "max_completion_length": 3}
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    trainer = getattr(trl, f"{name}Trainer")(
        load(folder),
        reward_funcs=reward,
        args=getattr(trl, f"{name}Config")(**settings, **options),
        train_dataset=datasets.Dataset.from_dict(PROMPTS),
        callbacks=callbacks(),
    )
    assert first_step(trainer)["kl"] == 0
    assert backends(trainer.ref_model) == {"triton"}
    assert not normswap.report(reward).swapped


@pytest.mark.exhaustive
@pytest.mark.parametrize("precomputes", [False, True], ids=["live", "precomputed"])
def test_kto_starts_with_no_reward(precomputes, folder, settings):
    trainer = trl.KTOTrainer(
        load(folder),
        load(folder),
        args=trl.KTOConfig(**settings, precompute_ref_log_probs=precomputes),
        train_dataset=datasets.Dataset.from_dict(
            {**PROMPTS, "completion": PAIRS["chosen"], "label": [True, False]}
        ),
        callbacks=callbacks(),
    )
    row = first_step(trainer)
    assert [row[key] for key in ("loss", "rewards/chosen", "rewards/rejected")] == [0.5, 0, 0]
    assert backends(trainer.ref_model) == {"triton"}


@pytest.mark.exhaustive
def test_a_teacher_is_patched_like_its_student(folder, settings):
    trainer = trl.DistillationTrainer(
        load(folder),
        teacher_model=(teacher := load(folder)),
        args=trl.DistillationConfig(**settings, max_completion_length=3),
        train_dataset=datasets.Dataset.from_dict(PROMPTS),
        callbacks=callbacks(),
    )
    assert first_step(trainer)["loss"] == 0
    assert backends(teacher) == {"triton"}


@pytest.mark.exhaustive
def test_a_method_that_the_user_sets_on_the_trainer_still_runs(folder, settings):
    trainer = dpo(folder, settings, callbacks())
    trainer.evaluation_loop = own = mock.Mock(wraps=trainer.evaluation_loop)
    trainer.train()
    trainer.evaluate(datasets.Dataset.from_dict(PAIRS))
    assert own.call_count == 1


@pytest.mark.exhaustive
def test_the_reference_is_not_patched_alone_after_an_unpatch(folder, settings):
    trainer = normswap.unpatch(dpo(folder, settings, callbacks()))
    assert_no_preference(trainer.evaluate(datasets.Dataset.from_dict(PAIRS)), "eval_")


def test_nothing_outlives_the_trainer_or_reaches_another(folder, settings):
    classes = [*trl.DPOTrainer.__mro__[:-1]]
    before = [dict(vars(cls)) for cls in classes]
    trainer = dpo(folder, settings, kept := callbacks())
    other = dpo(folder, settings, [])
    for each in (trainer, other):
        each.evaluate(datasets.Dataset.from_dict(PAIRS))
    assert not normswap.report(other).swapped
    assert [dict(vars(cls)) for cls in classes] == before
    reference = weakref.ref(trainer.ref_model)
    del trainer
    gc.collect()
    assert (reference(), len(kept[0]._models)) == (None, 0)
