"""`patch`, `unpatch` and `report` on objects that hold modules: trainers and pipelines."""

import pickle
import types

import lightning
import pytest
import torch
import transformers
from torch import nn

import normswap
from tests.folders import offline, save_pipeline  # noqa: F401
from tests.integrations.lightning_module import QUIET, Module
from tests.integrations.neighbours import IDS, folder, load  # noqa: F401
from tests.models import backends
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("offline")


def compare(holder, use):
    """Returns the report of the patched run."""
    expected = use(holder)
    assert normswap.patch(holder, kernel="triton", strict=True) is holder
    torch.testing.assert_close(use(holder), expected, rtol=1e-4, atol=1e-5)
    report = normswap.report(holder)
    assert normswap.unpatch(holder) is holder
    assert (len(normswap.report(holder).swapped), report.skipped) == (0, [])
    return report


def parts(report):
    """For each attribute of the holder, what its norms ran on."""
    names = {entry.name.split(".")[0] for entry in report.swapped}
    return {n: {e.backend for e in report.swapped if e.name.startswith(f"{n}.")} for n in names}


@pytest.fixture
def settings(tmp_path):
    return {"output_dir": tmp_path, "bf16": False, "report_to": [], "dataloader_pin_memory": False}


def test_a_trainer(folder, settings):  # noqa: F811
    trainer = transformers.Trainer(load(folder), transformers.TrainingArguments(**settings))
    rows = [{"input_ids": ids, "labels": ids} for ids in IDS.tolist()]
    report = compare(trainer, lambda t: t.predict(rows).predictions)
    assert (parts(report), len(report.swapped)) == ({"model": {"triton"}}, 5)


def test_a_dpo_trainer_with_its_reference_model(folder, settings):  # noqa: F811
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    pairs = datasets.Dataset.from_dict({"prompt": ["a:"], "chosen": ["b"], "rejected": ["c"]})
    arguments = trl.DPOConfig(**settings, pad_to_multiple_of=None)
    trainer = trl.DPOTrainer(load(folder), args=arguments, train_dataset=pairs, eval_dataset=pairs)
    with torch.no_grad():
        trainer.model.model.norm.weight.mul_(2)
    report = compare(trainer, lambda t: t.evaluate()["eval_loss"])
    assert parts(report) == {"model": {"triton"}, "ref_model": {"triton"}}

    normswap.patch(trainer, exclude="ref_model")
    assert set(parts(normswap.report(trainer))) == {"model"}


def test_a_lightning_trainer():
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, enable_checkpointing=False, **QUIET)
    with pytest.raises(TypeError, match="Trainer, which holds none"):
        normswap.patch(trainer)
    module = Module()
    report = compare(trainer, lambda t: t.predict(module))
    assert parts(report) == {"model": {"triton"}}


def test_a_transformers_pipeline(folder):  # noqa: F811
    pipeline = transformers.pipeline("feature-extraction", folder, device=DEVICE)
    report = compare(pipeline, lambda p: p("one", return_tensors=True))
    assert parts(report) == {"model": {"triton"}}


def test_a_diffusers_pipeline(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = {"block_out_channels": (16,), "layers_per_block": 1, "cross_attention_dim": 16, **blocks}
    unet |= {"sample_size": 8, "norm_num_groups": 1, "mid_block_type": None}
    vae = {"block_out_channels": (8,), "norm_num_groups": 1}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(save_pipeline(tmp_path, unet, vae))
    pipeline.to(DEVICE).set_progress_bar_config(disable=True)

    def use(pipeline):
        options = {"num_inference_steps": 1, "guidance_scale": 1, "output_type": "pt"}
        return pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).images

    report = compare(pipeline, use)
    # Nothing calls the VAE's encoder.
    assert parts(report) == {
        "unet": {"triton"},
        "text_encoder": {"triton"},
        "vae": {"triton", None},
    }


class Slotted:
    __slots__ = ("empty", "network")


def test_modules_in_slots_lists_and_dictionaries():
    norms = [nn.LayerNorm(8) for _ in range(5)]
    slotted = Slotted()
    slotted.network = norms[4]
    holder = types.SimpleNamespace(
        training=norms[0], stages=[norms[1], 3], heads={"a.b": norms[2], 0: norms[3]}, same=norms[0]
    )
    for each in (holder, slotted):
        normswap.patch(each, kernel="triton", strict=True)
    assert (len(normswap.report(holder).swapped), len(normswap.report(slotted).swapped)) == (4, 1)
    for norm in norms:
        norm.to(DEVICE)(torch.ones(2, 8, device=DEVICE))
        assert backends(norm) == {"triton"}
    assert b"normswap" not in pickle.dumps(normswap.unpatch(holder))


@pytest.mark.parametrize("function", [normswap.patch, normswap.unpatch, normswap.report])
@pytest.mark.parametrize("target", [None, "gpt2", nn.LayerNorm, types.SimpleNamespace(size=[3])])
def test_an_object_that_holds_no_module_is_an_error(function, target):
    with pytest.raises(TypeError, match=f"got {type(target).__name__}, which holds none"):
        function(target)
