"""Unpadding through the callback and the commands, in real trainers."""

import copy
import math
import warnings

import lightning
import pytest
import torch
import transformers

import normswap
from normswap.cli import _parser, bench
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.stack import Stack
from tests.folders import offline, save_model  # noqa: F401
from tests.support import DEVICE, ON_CPU, python
from tests.unpad.support import assert_unpadded, language_model, text

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
pytestmark = pytest.mark.usefixtures("offline")

LOG_2 = torch.tensor(math.log(2)).item()
WORDS = ["one", "two and a half", "three, four", "five or six or seven", "a", "eight!"]
PAIRS = {"prompt": ["say:", "tell me:"], "chosen": WORDS[:2], "rejected": WORDS[2:4]}


def callback(**options):
    return [normswap.NormSwap(kernel="pytorch", unpad=True, **options)]


@pytest.fixture
def settings(tmp_path):
    return {
        "output_dir": str(tmp_path / "out"),
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "use_cpu": DEVICE == "cpu",
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model", num_hidden_layers=2)


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def logged(trainer, key="loss"):
    return [row[key] for row in trainer.state.log_history if key in row]


def was_unpadded(model):
    stacks = [stack for module in model.modules() if (stack := Stack.of(module))]
    return {block.was_unpadded for stack in stacks for block in stack.blocks.values()}


@pytest.mark.exhaustive
def test_sentence_transformers_with_a_decoder_and_a_dense_head(folder, settings):
    """It calls the backbone's `forward` directly, and its modules derive from `ABC` first."""
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import losses, modules

    data = datasets.Dataset.from_dict({"anchor": WORDS, "positive": WORDS[::-1]})
    options = {**settings, "optim": "sgd", "per_device_train_batch_size": 3}
    models = []
    for callbacks in (callback(), []):
        torch.manual_seed(0)
        model = st.SentenceTransformer(folder, device=DEVICE, model_kwargs={"dtype": torch.float32})
        model.append(modules.Dense(model.get_embedding_dimension(), 8))
        st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(**options),
            data,
            loss=losses.MultipleNegativesRankingLoss(model),
            callbacks=callbacks,
        ).train()
        models.append(model)
    assert was_unpadded(models[0]) == {True}
    torch.testing.assert_close(*[each.state_dict() for each in models], rtol=1e-4, atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("packing", [False, True])
def test_trls_sft_ends_at_stocks_weights(folder, settings, packing):
    data, trainers = datasets.Dataset.from_dict({"text": WORDS * 4}), []
    options = {"packing": packing, "max_length": 32, "optim": "sgd"}
    for callbacks in (callback(), []):
        arguments = trl.SFTConfig(gradient_accumulation_steps=2, **options, **settings)
        trainer = trl.SFTTrainer(load(folder), arguments, train_dataset=data, callbacks=callbacks)
        trainer.train()
        trainers.append(trainer)
    ours, stock = trainers
    assert_unpadded(ours.model)
    assert logged(ours) == pytest.approx(logged(stock), rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def dpo(folder, settings, reference="built", **options):
    import peft

    adapter = peft.LoraConfig(target_modules="all-linear") if reference == "adapter" else None
    arguments = trl.DPOConfig(
        **{**settings, **options}, precompute_ref_log_probs=reference == "precomputed"
    )
    return trl.DPOTrainer(
        load(folder, torch.bfloat16),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict(PAIRS),
        callbacks=callback(),
        peft_config=adapter,
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("reference", ["built", "adapter", "precomputed"])
def test_dpo_with_a_learning_rate_of_zero(folder, settings, reference, flash_calls):
    trainer = dpo(folder, settings, reference, learning_rate=0.0)
    trainer.train()
    assert logged(trainer) == [LOG_2] * 3


class TakesBackEachStep(transformers.TrainerCallback):
    """The weights change by one step and then by its opposite, so that unpadding starts."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.weights = copy.deepcopy(model.state_dict())

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step > 1:
            model.load_state_dict(self.weights)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("reference", ["built", "adapter"])
def test_both_sides_of_dpo_are_unpadded_and_agree(folder, settings, reference, flash_calls):
    trainer = dpo(folder, settings, reference, max_steps=4)
    trainer.add_callback(TakesBackEachStep())
    trainer.train()
    first, moved, *restored = logged(trainer)
    assert (first, *restored) == (LOG_2,) * 3 and moved != LOG_2
    assert_unpadded(trainer.model)
    assert_unpadded(trainer.ref_model or trainer.model)
    flash_calls.clear()
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == LOG_2
    assert not flash_calls


@pytest.mark.exhaustive
@pytest.mark.parametrize("rate", [0.0, 1e-2])
def test_grpo(folder, settings, rate, flash_calls):
    options = {"learning_rate": rate, "max_steps": 6, "per_device_train_batch_size": 4}
    options |= {"num_generations": 2, "num_iterations": 2, "max_completion_length": 6, "beta": 0.1}
    trainer = trl.GRPOTrainer(
        load(folder, torch.bfloat16),
        lambda completions, **_: [float(sum(map(ord, each)) % 7) for each in completions],
        trl.GRPOConfig(**{**settings, **options}, epsilon=0.0),
        datasets.Dataset.from_dict({"prompt": PAIRS["prompt"]}),
        callbacks=callback(),
    )
    trainer.train()
    assert was_unpadded(trainer.model) == was_unpadded(trainer.ref_model) == {bool(rate)}
    if not rate:
        assert set(logged(trainer, "clip_ratio/region_mean") + logged(trainer, "kl")) == {0}


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit(model, callbacks, steps=4):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator=DEVICE, devices=1, max_epochs=1, callbacks=callbacks, **quiet
    )
    batches = [text((19, 3 + step, 12)) for step in range(steps)]
    trainer.fit(Module(model), torch.utils.data.DataLoader(batches, batch_size=None))
    return model


def test_lightning_ends_at_stocks_weights():
    stock = language_model("bert")
    ours = fit(copy.deepcopy(stock), callback())
    torch.testing.assert_close(ours.state_dict(), fit(stock, []).state_dict())
    assert_unpadded(ours)


@pytest.mark.parametrize(("implementation", "count"), [("eager", 1), ("sdpa", 0)])
def test_it_warns_once_if_it_was_asked_for_and_takes_no_block(implementation, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(language_model(attn_implementation=implementation), callback(), steps=10)
    said = [str(w.message) for w in caught if "unpadded" in str(w.message)]
    assert said == [f"normswap: no block was unpadded: {UnpadReason.MASK_KIND} (2 blocks)."] * count


@pytest.mark.parametrize(
    ("flags", "value"), [([], None), (["--unpad"], True), (["--no-unpad"], False)]
)
def test_the_commands_flags(flags, value):
    assert _parser().parse_args(["run", *flags, "train.py"]).unpad is value
    assert bench.Job.of(_parser().parse_args(["bench", "model", *flags])).unpad is value


@pytest.mark.exhaustive
def test_normswap_run_passes_the_option_on(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "from tests.unpad.test_trainers import *\nassert_unpadded(fit(language_model(), []))"
    )
    python("-m", "normswap", "run", "--kernel", "pytorch", "--unpad", script)


@pytest.mark.exhaustive
def test_normswap_bench_times_unpadded_blocks():
    arguments = "bench m --unpad --min-length 4 --length 24 --rounds 1 --precision 32-true"
    result = bench.measure(language_model(), _parser().parse_args(arguments.split()))
    assert "blocks to unpad: 2 taken" in result["report"]


@pytest.mark.exhaustive
def test_ddp_and_fsdp_with_ranks_that_decide_differently():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    done = python(*launch, "tests/unpad/ranks.py", env=ON_CPU)
    assert done.stdout.count("all scenarios agree") == 2
