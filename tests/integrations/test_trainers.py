"""The callback in Hugging Face's Trainer and in TRL, each beside the unpatched run."""

import gc
import pickle
import warnings
import weakref

import lightning
import pytest
import torch
import transformers

import normswap
from normswap import patcher
from tests.folders import offline, save_model  # noqa: F401
from tests.integrations.lightning_module import QUIET, Module
from tests.models import backends, batch, build
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("offline")

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 35).view(4, 8).tolist()]
TEXTS = ["one", "two and a", "three", "four, five", "six", "seven!"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(tmp_path):
    # Adam would blow up the rounding errors of gradients near zero.
    return {
        "output_dir": str(tmp_path),
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def load(folder, **options):
    transformers.set_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def trained(trainer):
    trainer.train()
    steps = [(row["loss"], row["grad_norm"]) for row in trainer.state.log_history if "loss" in row]
    assert len(steps) == 2
    return steps, {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}


def compare(make_trainer, use=trained):
    """Returns the patched trainer."""
    expected = use(make_trainer([]))
    trainer = make_trainer([normswap.NormSwap(kernel="triton", strict=True)])
    torch.testing.assert_close(use(trainer), expected, rtol=1e-4, atol=1e-5)
    assert backends(trainer.model) == {"triton"}
    return trainer


def plain_trainer(folder, settings, callbacks, lazy=False):
    model = {"model_init": lambda: load(folder)} if lazy else {"model": load(folder)}
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(args=arguments, train_dataset=ROWS, callbacks=callbacks, **model)


@pytest.mark.parametrize("lazy", [False, True], ids=["model", "model_init"])
@pytest.mark.parametrize(
    "use",
    [trained, lambda t: t.evaluate(ROWS)["eval_loss"], lambda t: t.predict(ROWS).predictions],
    ids=["train", "evaluate", "predict"],
)
@pytest.mark.filterwarnings("error:normswap")
def test_every_stage_matches_the_unpatched_run(use, lazy, folder, settings):
    compare(lambda callbacks: plain_trainer(folder, settings, callbacks, lazy), use)


def test_checkpoints_hold_nothing_of_ours_and_resume_unpatched(folder, settings, tmp_path):
    settings |= {"save_strategy": "steps", "save_steps": 1}
    (first := plain_trainer(folder, settings, [normswap.NormSwap(kernel="triton")])).train()
    for path in (tmp_path / "checkpoint-1").iterdir():
        assert b"normswap" not in path.read_bytes().lower(), path
    (second := plain_trainer(folder, settings, [])).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


def sft_trainer(model, settings, callbacks, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    arguments = trl.SFTConfig(**settings, max_length=16, pad_to_multiple_of=None)
    texts = datasets.Dataset.from_dict({"text": TEXTS})
    return trl.SFTTrainer(model, arguments, train_dataset=texts, callbacks=callbacks, **options)


def test_sft_with_packing(folder, settings):
    settings["packing"] = True
    trainer = compare(lambda callbacks: sft_trainer(load(folder), settings, callbacks))
    assert len(trainer.train_dataset) < len(TEXTS)


def test_qlora(folder, settings):
    bitsandbytes, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")

    def make_trainer(callbacks):
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = load(folder, quantization_config=config, device_map=DEVICE, dtype=torch.float32)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        return sft_trainer(model, settings, callbacks, peft_config=lora)

    trainer = compare(make_trainer)
    assert any(isinstance(m, bitsandbytes.nn.Linear4bit) for m in trainer.model.modules())


def test_dpo_with_its_reference_model(folder, settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = {"prompt": ["say:"] * 3, "chosen": TEXTS[:3], "rejected": TEXTS[3:]}

    def make_trainer(callbacks):
        return trl.DPOTrainer(
            load(folder),
            args=trl.DPOConfig(**settings, pad_to_multiple_of=None),
            train_dataset=datasets.Dataset.from_dict(pairs),
            callbacks=callbacks,
        )

    assert backends(compare(make_trainer).ref_model) == {"triton"}


def train_with_fabric(callback, set_up="setup"):
    fabric = lightning.Fabric(callbacks=[callback], accelerator=DEVICE, devices=1)
    model = getattr(fabric, set_up)(build("llama", num_hidden_layers=1))
    optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters()))
    for _ in range(2):
        fabric.backward(model(**batch("llama")).loss)
        optimizer.step()


@pytest.fixture(params=["hugging face", "lightning", "fabric"])
def warnings_of(request, folder, settings, monkeypatch):
    """Trains for two steps, as if on a GPU, and returns what was said of the first."""
    monkeypatch.setattr(patcher, "GPU", DEVICE)
    options = {"accelerator": DEVICE, "devices": 1, "enable_checkpointing": False, **QUIET}
    train = {
        "hugging face": lambda c: plain_trainer(folder, settings, [c]).train(),
        "lightning": lambda c: lightning.Trainer(
            callbacks=[c], max_steps=2, limit_val_batches=0, **options
        ).fit(Module()),
        "fabric": train_with_fabric,
    }[request.param]

    def warnings_of(**options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train(normswap.NormSwap(**options))
        return [str(each.message) for each in caught if "first step" in str(each.message)]

    return warnings_of


def test_a_first_step_without_triton_warns_once_and_says_why(warnings_of):
    (message,) = warnings_of(exclude="*norm")
    assert "no norm ran on Triton in the first step: excluded by '*norm'" in message
    if DEVICE == "cpu":
        (message,) = warnings_of()
        assert "the input is on cpu" in message
    assert warnings_of(kernel="triton", exclude="*layernorm") == []
    assert warnings_of(kernel="pytorch") == []


def test_fabrics_setup_module_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match=r"setup_module.*normswap\.patch\(model\)"):
        train_with_fabric(normswap.NormSwap(), "setup_module")
    with pytest.raises(ValueError, match="setup_module"):
        train_with_fabric(normswap.NormSwap(strict=True), "setup_module")


def test_the_callback_neither_pickles_nor_keeps_the_model(folder, settings):
    trainer = plain_trainer(folder, settings, [callback := normswap.NormSwap(recompute=True)])
    assert b"Qwen3" not in (pickled := pickle.dumps(callback))
    assert pickle.loads(pickled).options.recompute
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert model() is None
